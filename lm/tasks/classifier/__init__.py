"""The classifier: it predicts a whole text's class."""
