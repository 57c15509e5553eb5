"""Get the model, and have it and the canary answer a prompt."""
