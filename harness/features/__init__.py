"""One folder for each feature. Its `checks` are pure and hold its rows of the table; the rest does the work."""
