"""What happens between replicas. `engine.py` holds the algorithm."""
