"""The `lightning-diloco` command. Its interface is the command line: nothing here is for import."""
