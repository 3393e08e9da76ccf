"""Run these from the root of the repository, as `python -m examples.NAME`."""
