"""The report of many runs, in each of its formats."""
