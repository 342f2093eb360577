"""Time and memory of a training step, under the harness and under its peers."""
