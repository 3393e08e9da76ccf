"""Restores what a resumed `fit` needs besides weights: its position in the loops and the data, and its random state."""
