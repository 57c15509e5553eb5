"""The code that one vendor's toolkit needs."""
