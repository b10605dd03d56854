"""Using a trained model: scoring, generation and n-best rescoring, over any engine."""
