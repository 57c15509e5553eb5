"""One file that installs and runs the harness on a machine without a network."""
