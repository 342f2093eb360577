"""The engine under `optimizations.micro_batch_size`. Start reading at `engine.py`.

Nothing is sent during backward. On a GPU the host waits once for each cross entropy, and for each
buffer that is not BatchNorm's. A buffer that changes its shape is taken for a cache, and left to
its rank. A stream's batches are collated in the rank itself, not in its workers.
"""
