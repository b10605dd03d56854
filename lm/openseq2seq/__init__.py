"""OpenSeq2Seq's configs, prepared data and checkpoints, translated at the edge. Its files are only
ever read, and the core never imports this package."""
