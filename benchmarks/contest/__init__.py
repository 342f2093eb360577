"""The parts of benchmarks/patterns.py: its cases, its contenders, and their ranks."""
