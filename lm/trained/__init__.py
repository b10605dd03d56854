"""What `lm.load` returns: a trained language model or classifier, with each of its uses."""
