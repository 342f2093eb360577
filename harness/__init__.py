"""A PyTorch trial harness that gives a serial loop's weights on any number of ranks."""
