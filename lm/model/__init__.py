"""The model's maths, as functions of its weights. Read `spec`, `network`, `cells` and `heads`.

Nothing here knows the device: `kernels` supplies the ways of running it.
"""
