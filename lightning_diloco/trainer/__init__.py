"""Connects the Trainer's hooks to the lower packages, none of which imports Lightning."""

# Import Lightning before any module of this package. Its first import triggers the import of `strategy`,
# which would fail if a module that `strategy` needs were only half loaded.
import lightning  # noqa: F401
