"""Program output to facts."""
