"""The transport for replicas that are one job. It syncs over process groups.

Tensors take one of two paths. A matrix goes whole to one owner (`matrices.py`), because the rule needs all of it.
Any other tensor is split between all replicas (`rows.py`).
"""
