"""The screen that ends each command."""
