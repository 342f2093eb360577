"""Measurements, as ratios to peers in the same run. Run each with `python -m benchmarks.NAME`."""
