"""How sites reach decisions. This package uses neither tensors nor real time, so the tests can simulate it."""
