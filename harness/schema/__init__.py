"""The classes of every stored or printed format."""
