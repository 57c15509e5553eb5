"""Start a server, send it requests, and score its replies."""
