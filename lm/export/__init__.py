"""A model's one-token step, written for other runtimes."""
