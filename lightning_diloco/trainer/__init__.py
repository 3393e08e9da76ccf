"""Wires Lightning's hooks to the other packages, none of which knows Lightning."""
