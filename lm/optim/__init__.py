"""The optimizers, and the schedules of the learning rate."""
