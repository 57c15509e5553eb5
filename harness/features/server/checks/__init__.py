"""One module per `server.*` check."""
