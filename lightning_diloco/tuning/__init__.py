"""Chooses the options that the user has left open, from measurements and a model of the link."""
