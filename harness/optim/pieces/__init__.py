"""The engine under `optimizations.micro_batch_size`. Start reading at `engine.py`.

A *piece* is a micro-batch: the samples of one call of `train_batch`. `engine.py`, `sync.py`,
`stepper.py` and `closures.py` each subclass their namesake in `harness.optim`. What a piece leaves
behind becomes *terms*: its gradients in `terms.py`, and its changes to buffers in `buffers.py`.
`tree.py` adds the terms of all pieces on all ranks, and then the optimizers take their real step.

Nothing is sent during backward. On a GPU the host waits once for each cross entropy, and for each
buffer that is not BatchNorm's. A buffer that changes its shape is taken for a cache, and left to
its rank. A stream's batches are collated in the rank itself, not in its workers.
"""
