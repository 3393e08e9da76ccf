"""Small training tasks for the quality benchmarks. None of them knows about DiLoCo or needs a download."""
