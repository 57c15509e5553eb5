"""What the system says about a live process."""
