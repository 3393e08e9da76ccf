"""How sites reach decisions. It uses neither tensors nor real time, so the tests can simulate it."""
