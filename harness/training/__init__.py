"""The trial, its context, and the loop that runs it on every rank.

Start at `loop.py`. It trains a `Session`, which holds the trial, its callbacks and its data. What
the loop shares with the trial's context is in `RunState`.

A *share* is one rank's part of a global batch. A *piece* is a micro-batch, the samples of one call
of the trial under `optimizations.micro_batch_size`. A rank that has no samples of a batch may get a
*stand-in*, which repeats other ranks' samples to keep in step with them, and counts for nothing.
"""
