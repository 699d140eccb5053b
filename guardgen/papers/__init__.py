"""The papers' experiments and their baseline defences. Only the command line imports this."""
