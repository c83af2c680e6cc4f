"""Launches the recorded command again, in a sandbox, to answer a deep question."""
