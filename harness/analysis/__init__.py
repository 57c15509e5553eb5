"""Statistics, the tuning search and bisection."""
