"""Works out which rank of a hung job waits for which, and why."""
