"""Judge the user's own program."""
