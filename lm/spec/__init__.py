"""Which weights a model has, with their shapes, roles and first values."""
