"""Reads a log: a search finds the few lines that matter, and readers turn those into facts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from torchmedic.model import wording
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Fact
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.text.anchored import AnchoredLines
from torchmedic.sources.text.attribution import attributed
from torchmedic.sources.text.blocks import as_utf8, blocks_of, chunks_of
from torchmedic.sources.text.floods import scan
from torchmedic.sources.text.pastes import Paste
from torchmedic.sources.text.readers import other_readers
from torchmedic.sources.text.repair import respelled
from torchmedic.sources.text.scanner import Scanner
from torchmedic.sources.text.splitting import Splitter
from torchmedic.sources.text.tracebacks.reader import Tracebacks

# A text this short may be a paste, whose damage can hide a cue; mending it whole costs little.
LARGEST_PASTE = 200_000


def read_log(stream: BinaryIO, source: str, options: ReadOptions) -> Evidence:
    return read_text(as_utf8(chunks_of(stream)), source, options)


def read_text(
    chunks: Iterable[bytes], source: str, options: ReadOptions, rank: int | None = None
) -> Evidence:
    """`chunks` are UTF-8. `rank` is the writer of every line that does not name another."""
    tracebacks = Tracebacks(options.own_packages)
    anchored = AnchoredLines(options.anchors, tracebacks.took)
    others = other_readers(options.own_packages)
    # In this order, a line that a traceback takes is not kept a second time.
    scanner = Scanner([tracebacks, anchored, *others], Splitter(source, rank))
    paste = Paste(Splitter(source, rank))
    skipped = scan(paste.watched(_mended(blocks_of(chunks))), scanner)
    tracebacks.end(scanner.last_lines())
    anchored.trained_at = tracebacks.ledger.last_steps.printed
    # Within one line, as after a progress bar, an anchored line came before the exception.
    facts: list[Fact] = [*anchored.facts(), *tracebacks.facts()]
    facts += [fact for reader in others for fact in reader.facts()]
    facts += paste.facts(facts) if options.may_be_pasted else []
    facts.sort(key=lambda fact: fact.origin.line or float("inf"))
    gaps = []
    if dropped := tracebacks.ledger.dropped:
        errors = wording.count(dropped, "exception")
        gaps.append(f"{source}: {errors} between its first and its last ones were not kept")
    if cut_at := tracebacks.ledger.cut_at:
        gaps.append(
            f"{source}: the traceback at line {cut_at} is cut short; its end names the error"
        )
    if skipped:
        gaps.append(
            f"{source}: {max(1, skipped // 10**6):,} MB of lines that repeat others with changed"
            " numbers were passed over, so counts are too low"
        )
    return Evidence(attributed(facts), gaps)


def _mended(blocks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        size += len(block)
        yield respelled(block.decode(errors="replace")).encode() if size <= LARGEST_PASTE else block
