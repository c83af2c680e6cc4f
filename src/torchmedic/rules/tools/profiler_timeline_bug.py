"""torch.profiler's memory timeline crashed.

`prof.export_memory_timeline` rebuilds each tensor's life from the addresses that the profiler
recorded. If it missed a free, as it does when a tensor is released on another thread, and the
address is then used again, one tensor seems to have two creators and an assertion fails:
`assert not duplicates`, or "duplicate outputs" in newer versions.

The bug is torch's, and the call is now deprecated. The model and the data are not at fault.

Call `torchmedic.memory_timeline(prof, "memory.html")` in its place. It draws the same profiler's
events by address alone, so a missed free cannot break it. `torchmedic profile COMMAND` gives the
timeline with no profiler in the script at all.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.error_matches import all_lines, ended_well
from torchmedic.analysis.message_text import first_group
from torchmedic.probe.schema.base import Fact
from torchmedic.rules import Claim, Evidence, claim, rule

DUPLICATES = r"assert not duplicate|duplicate outputs: "


@rule(
    "profiler-timeline-bug",
    anchors=("assert not duplicate", "duplicate outputs: ", "export_memory_timeline"),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    failures = [
        raised
        for raised in evidence.failures()
        if raised.name == "AssertionError"
        and (
            raised.passes("profiler/_memory_profiler")
            or raised.text.startswith("AssertionError: duplicate outputs: ")
        )
    ]
    for raised in failures:
        operator = first_group(r"(aten::\w{1,60})", raised.message)
        yield _claim(raised, operator=operator, certain=True)
    # A description or a screenshot may keep only the assertion's words and the call.
    mentions, calls = all_lines(evidence, DUPLICATES), all_lines(evidence, "export_memory_timeline")
    if mentions and not failures and not ended_well(evidence):
        about_profiler = calls or any("rofiler" in line.text for line in mentions)
        if about_profiler:
            yield _claim(mentions[0], *calls[:1], operator="", certain=False)


def _claim(*facts: Fact, operator: str, certain: bool) -> Claim:
    return claim(
        *facts,
        title="`export_memory_timeline` hit a bug in torch's profiler; the model and data are "
        "not at fault",
        explanation=[
            "The profiler tells tensors apart by address. Once it has missed a free (one on "
            "another thread, for example) and the address is used again, its own check fails.",
            f"{f'`{operator}`' if operator else 'Any operator in the error'} only happened to "
            "get that address. Profiling fewer steps makes this rarer, not impossible.",
        ],
        fix=[
            'Call `torchmedic.memory_timeline(prof, "memory.html")` in place of '
            "`export_memory_timeline`, which torch has deprecated. A missed free cannot break it.",
            "Or take the profiler out of the script, and run it under `torchmedic profile`.",
        ],
        confidence="confirmed" if certain else "likely",
        quotes=() if certain else None,
    )
