"""The command line: `main` declares the commands, and the other modules implement them."""
