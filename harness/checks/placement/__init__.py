"""Where the weights are, and whether that was expected."""
