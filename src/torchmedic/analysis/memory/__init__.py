"""Reads amounts of memory, and says what held them."""
