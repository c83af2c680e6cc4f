"""Picks figures out of a message, and fits a phrase into a sentence."""

from __future__ import annotations

import re


def found(pattern: str, text: str) -> str:
    """What the pattern's one matching group holds, or nothing."""
    match = re.search(pattern, text)
    return next(filter(None, match.groups()), "") if match else ""


def numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", text)))


def sentence(phrase: str) -> str:
    return phrase and f"{phrase[0].upper()}{phrase[1:]}."


def continuing(words: str) -> str:
    """A sentence as it reads after a colon or an "or"."""
    return words[:1].lower() + words[1:]
