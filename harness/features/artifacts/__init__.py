"""What is verified: one module per kind."""
