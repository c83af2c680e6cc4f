"""Picks values out of an error message, and fits a phrase into a sentence."""

from __future__ import annotations

import re


def first_group(pattern: str, text: str) -> str:
    """Return the first group of the pattern that matched, or an empty string."""
    match = re.search(pattern, text)
    return next(filter(None, match.groups()), "") if match else ""


def numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", text)))


def sentence(phrase: str) -> str:
    return phrase and f"{phrase[0].upper()}{phrase[1:]}."


def lower_first(words: str) -> str:
    """Lower the first letter, so that a sentence can follow a colon or an "or"."""
    return words[:1].lower() + words[1:]
