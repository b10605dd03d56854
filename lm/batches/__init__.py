"""What a step reads, built on the host as a pure function of the seed and the step."""
