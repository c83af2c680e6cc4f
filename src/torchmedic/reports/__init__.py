"""Formats a diagnosis as text, JSON, Markdown or HTML. Nothing here decides anything."""
