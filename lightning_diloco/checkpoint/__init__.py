"""Saves and loads a run: the checkpoint format, and what each rank writes and reads."""
