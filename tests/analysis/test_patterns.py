"""Passing over a pattern without compiling it must never lose a match."""

import random
import re

import pytest

from torchmedic.analysis.patterns import first_match

ATOMS = ["a", "b", "B", "ab", ":", ".", "]", "{", r"\(", r"\|", r"\\", r"\w", r"\x61", "[]a]"]
ATOMS += ["[^]|]", r"[(\]b]", "(a|b)", "(?:a(b|:)|B)", "(?i:a)", "(?!a)", r"(?:\))"]
QUANTIFIERS = [""] * 8 + ["?", "*", "+", "*?", "+?", "{0,2}", "{2}", "{,1}?"]


@pytest.mark.parametrize("flags", [0, re.IGNORECASE])
def test_it_finds_what_a_plain_search_finds(flags):
    chance, matches = random.Random(0), 0
    for _ in range(400):
        pattern = "|".join(
            "".join(chance.choice(ATOMS) + chance.choice(QUANTIFIERS) for _ in range(3))
            for _ in range(chance.randint(1, 2))
        )
        for _ in range(25):
            text = "".join(chance.choices("aaabbB:(|]{\\", k=6))
            expected = re.search(pattern, text, flags)
            matches += bool(expected)
            assert bool(first_match([pattern], [text], flags)) == bool(expected), (pattern, text)
    assert matches > 1000


def test_the_first_pattern_wins_over_the_first_text():
    index, match = first_match(["absent", "disk full", "full"], ["full", "the disk full"])
    assert (index, match[0]) == (1, "disk full")


def test_a_pattern_whose_words_are_absent_is_not_compiled():
    assert first_match(["disk full (?P<twice>a)(?P<twice>b)"], ["out of memory"]) is None
