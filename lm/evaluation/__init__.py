"""A language model's perplexity: plain, with the neural cache, and with dynamic evaluation."""
