"""Work that writes evidence. A step never judges."""
