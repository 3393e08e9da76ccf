"""Run these from the root of the repository, as `python -m benchmarks.NAME`. docs/benchmarks.md has the method."""
