"""State at rest: the checkpoint format, and safe reads and writes through fsspec."""
