"""Recognises text that a job prints as data: a prompt, a model's answer, a dataset's record."""

from __future__ import annotations

import re

from torchmedic.sources.patterns import lazy_regex

_NAMES = (
    r"prompt|completion|prediction|generation|answer|question|instruction|decoded|reference"
    r"|ground[ _]truth|(?:generated|sampled?|model|decoded)[ _](?:text|output|response|code)"
    r"|generated(?:[ _]sample)?"
)
# At the start of a line, or of what a logger or a step's number introduces.
_LABEL = lazy_regex(
    rf"(?i)(?:^[\W\d]{{0,40}}|(?:[|\]:-]|\d) )(?:{_NAMES})s?"
    r"(?: #?\d{1,9})?(?:\]?:|\]| ?[=-]{3,})"
    r"(?! *\d+(?:%|it \[))"  # a progress bar
)
_DATA_KEYS = rf"(?:{_NAMES}|label|target|response|result)s?|pred|output|content|task_id|passed"
_DATA_KEY = lazy_regex(rf"""['"](?:{_DATA_KEYS})['"]: ?""")
_LOG_KEY = lazy_regex(
    r"""['"](?:level|levelname|severity|logger|stream|stream_name|py_callstack)['"]: ?"""
)
_ERROR_WORD = lazy_regex(r"Error|ERROR|FATAL|CRITICAL|[Ff]ail")
MAX_LABEL_END = 120


def label_end(text: str) -> int | None:
    """Returns where the generated text starts, if the line has a label such as "Prompt:"."""
    label = _LABEL.search(text, 0, MAX_LABEL_END)
    return label.end() if label and not _ERROR_WORD.search(text, 0, label.end()) else None


def is_data_key(key: str) -> bool:
    return bool(re.fullmatch(_DATA_KEYS, key))


def is_data_record(text: str) -> bool:
    return bool(_DATA_KEY.search(text)) and not _LOG_KEY.search(text)


def without_generated(text: str) -> str:
    brace = text.find("{")
    error = brace >= 0 and _ERROR_WORD.search(text)
    if error and error.start() > brace and is_data_record(text):
        return text[:brace]
    # A traceback that goes on in the next lines is judged as a whole.
    if (end := label_end(text)) and not text.endswith("call last):") and "loss" not in text:
        return text[:end]
    return text
