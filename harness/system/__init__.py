"""Child processes, files, the cache, locks and facts about the host."""
