"""The engine under `optimizations.micro_batch_size`. Start reading at `engine.py`."""
