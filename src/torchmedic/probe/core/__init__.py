"""The session, torch's hooks and the events that they publish, and the run folder's writer."""
