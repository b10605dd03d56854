"""The model, as functions of a dict of weights. Tensors are time-major: [time, batch, units]."""
