"""Reads a Jupyter notebook's outputs as a log. Its code and prose are left out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import msgspec

from torchmedic.sources.unreadable import EmptyFile, NotALog, read_whole

MAX_NOTEBOOK_BYTES = 64 << 20  # it is one JSON value, and has to be held whole

Text = str | list[str]


class _DisplayData(msgspec.Struct):
    plain: Text = msgspec.field(default="", name="text/plain")


class _CellOutput(msgspec.Struct):
    text: Text = ""
    data: _DisplayData | None = None
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = []


class _NotebookCell(msgspec.Struct):
    outputs: list[_CellOutput] = []


class _Notebook(msgspec.Struct):
    cells: list[_NotebookCell]


def is_notebook(head: bytes) -> bool:
    return bool(re.match(rb'\s*\{\s*"(?:cells"\s*:\s*\[|nbformat(?:_minor)?"\s*:)', head)) or bool(
        re.match(rb'\s*\{\s*"metadata"\s*:', head) and re.search(rb'"nbformat"|"kernelspec"', head)
    )


def notebook_outputs(chunks: Iterable[bytes], source: str) -> Iterator[bytes]:
    advice = "save the failing cell's output as text"
    data = read_whole(chunks, MAX_NOTEBOOK_BYTES, f"{source}: a notebook", advice)
    try:
        cells = msgspec.json.decode(data, type=_Notebook).cells
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise NotALog(f"{source}: a notebook that is cut short or damaged ({error})") from None
    del data
    outputs = [output for cell in cells for output in cell.outputs]
    if not outputs:
        raise EmptyFile(f"{source}: a notebook without outputs; save it after the cell has failed")
    for output in outputs:
        yield _text_of(output).removesuffix("\n").encode(errors="replace") + b"\n"


def _text_of(output: _CellOutput) -> str:
    if output.ename:
        # The blank lines end the message, which would otherwise take in the next cell's output.
        return "\n".join(output.traceback or [f"{output.ename}: {output.evalue}"]) + "\n" * 5
    return "".join(output.data.plain if output.data else output.text)
