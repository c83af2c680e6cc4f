"""Turns files into facts. Nothing here names a diagnosis."""
