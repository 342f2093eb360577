"""`harness verify`: checks both promises on a few steps of the user's own trial.

Weights alone mislead: Adam turns the rounding in a gradient near zero into a whole step, and hides
a gradient that is twice too large. So each gradient is compared too, before clipping.

- In float64, a gradient or a buffer may be off by 1e-6 of its norm, and a weight tensor by 1e-9.
- If the runs drift apart after the first gradient, the second is run again, and continues from the
  reference's gradients and weights after each comparison. What still differs is real.
- In the trial's own precision, which is also used if it fails in float64, a gradient may be off by
  0.5%, plus four times the noise of a run whose sums are rounded otherwise.

Metrics are compared with both runs at the single rank's weights. Resuming is tried on N ranks, in
the trial's own precision, from just inside a window. Accumulation is tried on one rank, at the
trial's largest frequency or 2. A Determined project's checkpoints are not loaded.
"""
