"""Runs the rules on the facts from the sources, and ranks what they find."""
