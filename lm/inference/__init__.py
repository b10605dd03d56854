"""Using a model: evaluation, the neural cache, dynamic evaluation, scoring, generation, export."""
