"""Reasoning and wording that rules of several groups share."""
