"""Shares the training data out between sites. `ledger.py` is the run's side of it, and `assignment.py` a site's."""
