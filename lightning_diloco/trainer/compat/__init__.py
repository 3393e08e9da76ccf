"""Every use of Lightning's private names. tests/trainer/test_compat.py fails when Lightning changes one of them."""
