"""What computes a `LanguageModel`'s probabilities: each is an `inference.engine.Engine`."""
