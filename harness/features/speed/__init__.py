"""Timed processes."""
