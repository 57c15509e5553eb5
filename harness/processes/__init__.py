"""Start each process that runs a model, and store what was observed of it. Nothing here judges."""
