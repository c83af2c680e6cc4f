"""Amounts of memory, and what held them."""
