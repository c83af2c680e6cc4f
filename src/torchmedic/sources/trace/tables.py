"""Sorts events into compact columns as they are decoded. This is the reader's inner loop."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable

from torchmedic.sources.trace import code, names
from torchmedic.sources.trace.events import Arguments, TraceEvent
from torchmedic.sources.trace.names import Role, Work
from torchmedic.sources.trace.span_arrays import SpanList

MAX_DURATION = 7 * 86_400e6  # microseconds; Kineto has written unfinished events as years long
EARLIEST, LATEST = -1e19, 1e19
NONE = -1  # in a column of numbers
_NO_ARGUMENTS = Arguments()
_STEP, _BACKWARD = Role.STEP, Role.BACKWARD  # looking up an enum's member is slow


class TraceThread:
    def __init__(self, process: str) -> None:
        self.process = process
        self.operators = SpanList()  # and annotations; tagged with the name
        # Tagged with the name, but backward nodes with their sequence number.
        self.roles: dict[Role, SpanList] = defaultdict(SpanList)
        self.code = SpanList()  # tagged with an index into `EventTables.contexts`
        # Autograd's numbers for forward operators, which their backward nodes repeat.
        self.sequences, self.sequence_moments = array("q"), array("d")
        self.calls = SpanList()  # of the GPU's runtime; tagged with an index into the next two
        self.call_names, self.correlations = array("i"), array("q")


class AllocationColumns:
    """One device's allocations and frees, in the file's order."""

    def __init__(self) -> None:
        self.moments = array("d")
        self.addresses, self.sizes, self.totals = array("q"), array("q"), array("q")
        self.threads: list[TraceThread] = []


class EventTables:
    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self.names: list[str] = []
        self.contexts: list[code.CodeContext] = []
        self.threads: dict[tuple[str, str], TraceThread] = {}
        self.work = {kind: SpanList() for kind in Work}  # tagged with an index into the next two
        self.work_names, self.work_correlations = array("i"), array("q")
        self.devices: set[int] = set()
        self.allocations: dict[tuple[int, int], AllocationColumns] = defaultdict(AllocationColumns)
        self.compile_ids: list[tuple[float, str]] = []
        self.events = self.functions = self.stacks = self.runtime_calls = 0
        self.indexed = self.last_index = 0  # the profiler numbers the host's events
        self._own_packages = own_packages
        self._threads: dict[tuple[object, object], TraceThread] = {}
        self._operators: dict[str, tuple[int, Role | None]] = {}
        self._kernels: dict[str, tuple[int, Work]] = {}
        self._calls: dict[str, int] = {}
        self._code: dict[str, int] = {}
        self._readers: dict[str | None, Callable[[TraceEvent, Arguments], None]] = {
            **dict.fromkeys(["cpu_op", "user_annotation", "Operator", "operator"], self._operator),
            **dict.fromkeys(["cuda_runtime", "cuda_driver", "Runtime", "runtime"], self._call),
            **dict.fromkeys(["xpu_runtime", "privateuse1_runtime", "hip_runtime"], self._call),
            **dict.fromkeys(["kernel", "Kernel"], self._kernel),
            **dict.fromkeys(["gpu_memcpy", "gpu_memset", "Memcpy", "Memset"], self._copy),
            "python_function": self._function,
            None: self._legacy,
        }

    def add(self, events: list[TraceEvent]) -> None:
        self.events += len(events)
        readers, indices = self._readers, []
        for event in events:
            if event.ph == "X":
                read = readers.get(event.cat) if 0.0 <= event.dur < MAX_DURATION else None
            elif event.name == "[memory]":
                read = self._allocation
            else:
                continue
            if read and EARLIEST < event.ts < LATEST:
                arguments = event.args or _NO_ARGUMENTS
                read(event, arguments)
                if arguments.index is not None:
                    indices.append(arguments.index)
        self.indexed += len(indices)
        self.last_index = max(self.last_index, max(indices, default=0))

    def finish(self) -> None:
        for thread in self.threads.values():
            for track in (thread.operators, thread.code, thread.calls, *thread.roles.values()):
                track.sort()
        for track in self.work.values():
            track.sort()

    def _thread(self, event: TraceEvent) -> TraceThread:
        thread = self._threads.get((event.pid, event.tid))
        if thread is None:  # old traces write one thread's id both as a number and as text
            process = str(event.pid)
            thread = self.threads.setdefault((process, str(event.tid)), TraceThread(process))
            self._threads[event.pid, event.tid] = thread
        return thread

    def _add_name(self, name: str) -> int:
        self.names.append(name)
        return len(self.names) - 1

    def _operator(self, event: TraceEvent, arguments: Arguments) -> None:
        known = self._operators.get(event.name)
        if known is None:
            known = self._add_name(event.name), names.role_of(event.name)
            self._operators[event.name] = known
        name, role = known
        thread = self._threads.get((event.pid, event.tid)) or self._thread(event)
        start, end, sequence = event.ts, event.ts + event.dur, arguments.sequence
        if role is None:
            if sequence is not None:
                thread.sequence_moments.append((start + end) / 2)
                thread.sequences.append(sequence)
        elif role is _BACKWARD:
            thread.roles[role].add(start, end, NONE if sequence is None else sequence)
        else:
            thread.roles[role].add(start, end, name)
            if role is _STEP:
                return
        track = thread.operators  # `add`, without the call
        track.starts.append(start)
        track.ends.append(end)
        track.tags.append(name)
        if arguments.compile_id:
            self.compile_ids.append((start, arguments.compile_id))
        if stack := arguments.stack:
            self.stacks += 1
            text = stack if isinstance(stack, str) else ";".join(stack)
            if (context := self._code.get(text)) is None:
                context = self._code[text] = self._intern(code.of_stack(text, self._own_packages))
            if context != NONE:
                thread.code.add(start, end, context)

    def _function(self, event: TraceEvent, _: Arguments) -> None:
        self.functions += 1
        name = event.name
        if (context := self._code.get(name)) is None:
            if name.startswith("<built-in"):  # each holds an address, so they are not remembered
                return
            context = self._code[name] = self._intern(code.of_function(name, self._own_packages))
        if context != NONE:
            self._thread(event).code.add(event.ts, event.ts + event.dur, context)

    def _intern(self, context: code.CodeContext | None) -> int:
        if context is None or not (context.sites or context.modules):
            return NONE
        self.contexts.append(context)
        return len(self.contexts) - 1

    def _call(self, event: TraceEvent, arguments: Arguments) -> None:
        self.runtime_calls += 1
        if (name := self._calls.get(event.name)) is None:
            notable = names.NOTABLE_CALL.search(event.name)
            name = self._calls[event.name] = self._add_name(event.name) if notable else NONE
        if name != NONE:
            thread = self._threads.get((event.pid, event.tid)) or self._thread(event)
            thread.calls.add(event.ts, event.ts + event.dur, len(thread.call_names))
            thread.call_names.append(name)
            thread.correlations.append(_or_none(arguments.correlation))

    def _kernel(self, event: TraceEvent, arguments: Arguments, kind: Work | None = None) -> None:
        known = self._kernels.get(event.name)
        if known is None:
            name = self._add_name(names.short_kernel(event.name))
            known = name, kind or names.work_of(event.name)
            self._kernels[event.name] = known
        self.work[known[1]].add(event.ts, event.ts + event.dur, len(self.work_names))
        self.work_names.append(known[0])
        self.work_correlations.append(_or_none(arguments.correlation))
        self.devices.add(arguments.device or 0)

    def _copy(self, event: TraceEvent, arguments: Arguments) -> None:
        self._kernel(event, arguments, Work.COPY)

    def _legacy(self, event: TraceEvent, arguments: Arguments) -> None:
        """Reads an event with no category, as torch.autograd.profiler writes without Kineto."""
        if event.pid == "CUDA functions":
            self._kernel(event, arguments)
        elif event.pid == "CPU functions":
            self._operator(event, arguments)

    def _allocation(self, event: TraceEvent, arguments: Arguments) -> None:
        if not arguments.bytes:
            return
        device = self.allocations[arguments.device_type or 0, arguments.device_id or 0]
        device.moments.append(event.ts)
        device.addresses.append(NONE if arguments.address is None else arguments.address % 2**63)
        device.sizes.append(arguments.bytes)
        device.totals.append(_or_none(arguments.total))
        device.threads.append(self._thread(event))


def _or_none(number: int | None) -> int:
    return NONE if number is None else number
