"""The model's maths, as functions of its weights. Read `network`, `cells/lstm`, then `gradients`.

Nothing here knows the device: `kernels` supplies the ways of running it.
"""
