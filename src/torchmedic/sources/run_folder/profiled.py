"""Reads what `profile` leaves in a run folder."""

from __future__ import annotations

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from torchmedic.model import wording
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.run_folder import PLAN_FILE, PROBE_FOLDER
from torchmedic.model.usage import MemoryTimeline
from torchmedic.probe.schema.base import Fact, Origin, as_ranks, with_origin
from torchmedic.probe.schema.profile import PROFILE, TRACE, Profile, Time, Timing
from torchmedic.sources import own_json
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder.files import decoded
from torchmedic.sources.text.blocks import CHUNK_BYTES
from torchmedic.sources.trace import read_trace

MAX_FILE_BYTES = 512 << 20  # ten million allocations
# Where recording slowed the steps more, the trace shows a GPU starved by torchmedic itself.
MAX_SLOWDOWN = 1.15
NO_STEP = "nothing was profiled: the job took no training step, or was killed before the last"


class _Plan(msgspec.Struct):
    kind: str = ""


def read_profiled(
    record: Path, options: ReadOptions, gaps: list[str], unread: list[Path]
) -> list[Fact]:
    found = profiles(record, unread)
    if not found:
        plan = decoded(record / PLAN_FILE, _Plan)
        gaps += [NO_STEP] if plan and plan.kind == "profile" else []
        return []
    from torchmedic.sources.allocations import replay_recorded

    facts: list[Fact] = []
    for profile, trace in found:
        own: list[Fact] = [replay_recorded(each) for each in profile.memory]
        if timing := profile.timing:
            device = next((each.device for each in profile.memory), "")
            timing = replace(timing, time=replace(timing.time, device=device))
            on_gpu = device.startswith("cuda")
            own += _with_gpu(timing, trace, options, gaps) if trace and on_gpu else [timing]
        facts += [with_origin(fact, ranks=as_ranks(profile.rank), live=True) for fact in own]
    gaps += dict.fromkeys(gap for profile, _ in found for gap in _gaps(profile))
    return facts


def profiles(record: Path, unread: list[Path] | None = None) -> list[tuple[Profile, Path | None]]:
    """Read each rank's profile and trace. Of a script's commands, the one with most steps wins."""
    best: dict[int | None, tuple[Profile, Path | None]] = {}
    for path in sorted((record / PROBE_FOLDER).glob(f"*.{PROFILE}")):
        profile, trace = _decoded(path), path.with_suffix(f".{TRACE}")
        if profile is None and unread is not None:
            unread.append(path)
        if profile and (profile.rank not in best or profile.taken > best[profile.rank][0].taken):
            best[profile.rank] = profile, trace if _is_regular_file(trace) else None
    return [best[rank] for rank in sorted(best, key=lambda rank: rank or 0)]


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _decoded(path: Path) -> Profile | None:
    with contextlib.suppress(OSError):
        if _is_regular_file(path) and path.stat().st_size <= MAX_FILE_BYTES:
            return own_json.decode(path.read_bytes(), Profile)
    return None


def _gaps(profile: Profile) -> Iterator[str]:
    ended = f"the job ended after {wording.count(profile.taken, 'step')}"
    measured = (profile.timing.time.steps or 0) if profile.timing else 0
    if not measured:
        yield f"{ended}, before any had followed the warm-up, so none was timed"
    elif profile.slowed:
        yield (
            f"{ended}, so the times are those of {wording.count(measured, 'step')} under the "
            "profiler, which slows small operators down"
        )
    elif measured < profile.wanted:
        yield f"{ended}, so only {measured} of {profile.wanted} were timed"
    if profile.memory and not profile.slowed and profile.recorded < profile.wanted:
        recorded = wording.count(profile.recorded, "step")
        yield f"the trace and the memory timeline hold {recorded}: more would have been too large"


def _with_gpu(timing: Timing, trace: Path, options: ReadOptions, gaps: list[str]) -> list[Fact]:
    try:
        with gzip.open(trace) as file:
            evidence = read_trace(iter(lambda: file.read(CHUNK_BYTES), b""), trace.name, options)
    except (OSError, EOFError, zlib.error, TorchmedicError) as error:
        gaps.append(f"the trace could not be read, so there are no figures for the GPU: {error}")
        return [timing]
    traced = next((each.time for each in evidence.of(Timing) if each.time.gpu), None)
    if traced is None:
        gaps.append("the profiler recorded no kernel, so there are no figures for the GPU")
        return [timing]
    merged = replace(timing, time=with_gpu_figures(timing.time, traced))
    if traced.step_seconds > MAX_SLOWDOWN * timing.time.step_seconds:
        return [merged]
    rest = (fact for fact in evidence.facts if not isinstance(fact, (Timing, MemoryTimeline)))
    return [merged, *(replace(fact, origin=Origin()) for fact in rest)]


def with_gpu_figures(timed: Time, traced: Time) -> Time:
    """Recording slows the host and not the kernels, so they fill more of a step without it."""
    busy = 1 - traced.gpu.get("idle", 0.0)
    slowed = traced.step_seconds / (timed.step_seconds or 1)
    scale = min(max(slowed, 1), 1 / busy) if busy > 0 else 1
    gpu = {**traced.gpu, "idle": round(1 - busy * scale, 4)}
    gpu |= {name: round(gpu[name] * scale, 4) for name in ("compute", "non_compute") if name in gpu}
    # The trace reader joins the nested modules' names, each of which is a whole path here.
    paths = {module.name.replace(".", "_"): module.name for module in timed.modules}
    kernels = (
        replace(kernel, module=paths.get((kernel.module or "").rpartition(".")[2]))
        for kernel in traced.kernels
    )
    return replace(timed, gpu=gpu, kernels=tuple(kernels), device=traced.device or timed.device)
