"""Run a matrix's cells on machines that are reached by ssh."""
