"""One module per command: validate the input, order the steps, and record."""
