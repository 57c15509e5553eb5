"""Settings to flags and back, by the program's --help."""
