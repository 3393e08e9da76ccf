"""Turns a site's tensors into slices, merges the slices, and applies the result."""
