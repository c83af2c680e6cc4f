"""Lists what torch.compile compiled while the trace ran."""

from __future__ import annotations

import re
from bisect import bisect_left

from torchmedic.model.traces import Compile
from torchmedic.probe.schema.base import Frame
from torchmedic.sources.trace.host import HostActivity
from torchmedic.sources.trace.names import Role
from torchmedic.sources.trace.steps import Steps
from torchmedic.sources.trace.tables import TraceThread

_ID = re.compile(r"(\d{1,9})/(\d{1,9})")  # "2/5": the third function's sixth compilation


def find_compiles(host: HostActivity, steps: Steps) -> tuple[Compile, ...]:
    ids = sorted(host.tables.compile_ids)
    found = []
    for thread in host.threads:
        spans = list(host.union(Role.COMPILE, [thread]))
        nexts = [start for start, _ in spans[1:]] + [float("inf")]
        for (start, end), following in zip(spans, nexts, strict=False):
            # The code that was just compiled runs next, in a region that is named after it.
            regions = thread.roles[Role.COMPILED]
            region = bisect_left(regions.starts, end)
            ran = region < len(regions) and regions.starts[region] < following
            name = host.tables.names[regions.tags[region]] if ran else ""
            given = bisect_left(ids, (start, ""))
            number = _ID.search(ids[given][1] if given < len(ids) and ids[given][0] < end else name)
            found.append(
                Compile(
                    seconds=(end - start) / 1e6,
                    step=steps.number_at(start),
                    frame=int(number[1]) if number else None,
                    earlier=int(number[2]) if number else None,
                    function=_function(host, thread, region) if ran else None,
                )
            )
    return tuple(found)


def _function(host: HostActivity, thread: TraceThread, region: int) -> Frame | None:
    regions, code = thread.roles[Role.COMPILED], thread.code
    index = bisect_left(code.starts, regions.starts[region])
    if index == len(code) or code.starts[index] >= regions.ends[region]:
        return None
    sites = host.tables.contexts[code.tags[index]].sites
    if not sites:
        return None
    return Frame(file=sites[-1].file, line=sites[-1].line, function=sites[-1].function, own=True)
