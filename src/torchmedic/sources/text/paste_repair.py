"""Undoes what Markdown, forums and web pages do to pasted text."""

from __future__ import annotations

import re

from torchmedic.sources.patterns import lazy_regex

_REPLACEMENTS = {
    "\xa0": " ",
    "\u201c": '"',
    "\u201d": '"',
    "\u2018": "'",
    "\u2019": "'",
    "\u200b": "",
    "\ufeff": "",
    "#011": "\t",
}
_DUNDERS = ("init", "main", "call", "getitem", "next", "iter", "del")  # Markdown makes them bold
_REPLACEMENTS |= {f"**{name}**": f"__{name}__" for name in _DUNDERS}
_REPLACED = lazy_regex("|".join(map(re.escape, _REPLACEMENTS)))
# Only whole entities: HTML would also read one in a URL's "&region=". None is a line break.
_ENTITY = lazy_regex(r"&(?:[a-z]{2,6}|#x?[2-9]\w);")
# Colour codes whose escape character was spelled out, replaced or dropped.
_COLOUR = lazy_regex(r"\[(?:[0349][\d;]{0,14}|[12](?:;[\d;]{1,12})?)m(?!s?\]|in\b| ?\d+s)")
_ESCAPE_CHARACTER = lazy_regex(r"(?:#033|\^\[|\\x1b|\\u001b|\\033|[\ufffd\u241b\u2190])(?=\[\d)")
_TAG = lazy_regex(r"</?(?:a|b|br|code|pre|span)(?: [^<>\n]{0,600})?/?>")
_LINK = lazy_regex(r"\[([^\[\]\n]{1,300})\]\((?:https?|file|vscode[\w-]*):[^()\s]{0,600}\)")
_ESCAPED = lazy_regex(r"\\([\[\]<>*#])|(?<=\w)\\(_)(?![\w.-]*(?:\\|\.py))")
_BOLD = lazy_regex(r"(?<![\w*(])\*\*(?=\S)([^*\n]{1,2000})(?<=[^\s(,])\*\*(?![*(])")


def repair_paste(text: str) -> str:
    """Returns the text without entities, tags and Markdown. It keeps the line breaks."""
    if "&" in text:
        import html

        text = _ENTITY.sub(lambda found: html.unescape(found[0]), text)
    if not text.isascii() or "#011" in text or "**" in text:
        text = _REPLACED.sub(lambda found: _REPLACEMENTS[found[0]], text)
    if "[" in text and _COLOUR.search(text):
        text = _COLOUR.sub("", _ESCAPE_CHARACTER.sub("", text))
    if "<" in text:
        text = _TAG.sub("", text)
    if "](" in text:
        text = _LINK.sub(r"\1", text)
    if "\\" in text:
        text = _ESCAPED.sub(lambda found: found[1] or found[2], text)
    return _BOLD.sub(r"\1", text) if "**" in text else text


def unfenced(line: str) -> str:
    """Returns the line without the backticks that opened or closed a pasted block."""
    if "`" not in line:
        return line
    line = line.removeprefix("```").removesuffix("```")
    opens, closes, ticks = line.lstrip().startswith("`"), line.endswith("`"), line.count("`")
    if opens and closes and ticks % 2 == 0 and (ticks == 2 or ": " in line.split("`")[1]):
        return line.replace("`", "", 1)[:-1]
    if ticks % 2 and opens:
        return line.replace("`", "", 1)
    return line[:-1] if ticks % 2 and closes else line
