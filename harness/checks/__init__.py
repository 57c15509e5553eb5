"""The table of checks, and the judge that applies it to stored evidence."""
