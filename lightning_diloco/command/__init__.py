"""The `lightning-diloco` command. Its only interface is the command line, so don't import from this package."""
