"""Formats the rules' manual pages, and their index, for a terminal."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchmedic.model import wording
from torchmedic.model.errors import TorchmedicError, unknown


class ManualPage(NamedTuple):
    code: str
    group: str
    text: str  # Markdown; the first line is a summary


def index(pages: Iterable[ManualPage], width: int) -> str:
    ordered = sorted(pages, key=lambda page: (page.group == "fallback", page.group, page.code))
    column = max(len(page.code) for page in ordered) + 4
    hang = " " * (column if width >= 2 * column else 6)
    lines = []
    for group, members in itertools.groupby(ordered, key=lambda page: page.group):
        lines.append(group)
        for member in members:
            entry = f"  {member.code}  ".ljust(len(hang)) + member.text.partition("\n")[0]
            lines += textwrap.wrap(entry, width, subsequent_indent=hang, break_on_hyphens=False)
    return "\n".join([*lines, "", "`torchmedic codes CODE` prints one's manual page."])


def find(pages: Mapping[str, ManualPage], code: str) -> ManualPage:
    """A word that is no code, such as "nan", leads to the codes whose pages come to it soonest."""
    if code in pages:
        return pages[code]
    word = re.compile(rf"\b{re.escape(code)}(?:s|ed)?\b", re.IGNORECASE)
    found = ((word.search(f"{name} {each.text}"), name) for name, each in pages.items())
    if about := [name for _, name in sorted((hit.start(), name) for hit, name in found if hit)]:
        raise TorchmedicError(f"unknown code {code!r}; see {wording.listed(about, 5)}")
    raise TorchmedicError(f"{unknown('code', code, pages)}; `torchmedic codes` lists all")


def page(manual: ManualPage, width: int) -> str:
    blocks = [f"{manual.code} ({manual.group})"]
    for block in manual.text.split("\n\n"):
        if block.startswith(("    ", "```")):
            blocks.append(block)
            continue
        rows = []
        for item in re.split(r"\n(?=- )", block):
            text, hang = " ".join(item.split()), "  " if item.startswith("- ") else ""
            rows.append(textwrap.fill(text, width, subsequent_indent=hang, break_on_hyphens=False))
        blocks.append("\n".join(rows))
    return "\n\n".join(blocks)
