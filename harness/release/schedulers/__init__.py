"""How a whole command is run on another machine."""
