"""How the model's maths is run on a device. `plan` chooses, and the model never asks."""
