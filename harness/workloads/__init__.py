"""What a model is asked to do, and how it is asked."""
