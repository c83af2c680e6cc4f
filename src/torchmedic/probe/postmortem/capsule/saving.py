"""Writes a capsule: batches and random states for each rank, and the weights where possible."""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import os
import shutil
import sys
import time
from numbers import Integral
from typing import Any

import torch

from ... import CAPSULE_BYTES, RUNS_BYTES
from ...core import rng
from ...core.backward_passes import BackwardPass, BackwardPasses
from ...core.own_code import is_own_file
from ...core.recent_batches import BatchRecord
from ...core.session import SessionState, current_session
from ...introspect import datasets
from ...introspect.tensors import on_host, size_of
from . import weights

FOLDER = os.path.join(os.path.dirname(current_session().writer.folder), "capsule")
SPARE_DISK = 4  # times the capsule's size: the job's own checkpoints come first
PEER_SECONDS, WEIGHT_SECONDS = 2.0, 120.0
MAX_SOURCES = 500
RUNS_FOLDER = ".torchmedic"


def limit() -> int:
    return int(os.environ.get(CAPSULE_BYTES) or 0)


def save(reason: str, chosen: list[BackwardPass], step: int, no_weights: str = "") -> None:
    """`no_weights` says why the weights are not wanted."""
    if not limit():
        return
    name = f"rank-{current_session().progress.rank() or 0}"
    try:
        os.makedirs(FOLDER, 0o700, exist_ok=True)
        batches = _distinct(chosen)
        saved = _batches(batches, reason == "device")
        content = {
            "start": rng.portable(rng.InitialState.current().state),
            "rng": [rng.portable(made.rng) for made in chosen],
            "batches": saved,
        }
        _write(content, f"{name}.pt")
        file, no_weights = (None, no_weights) if no_weights else _save_weights(name)
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None) != errno.EMFILE:  # then that is the job's own error
            current_session().writer.gap(f"the capsule could not be saved: {error}")
        return
    described = {
        "reason": reason,
        "passes": len(chosen),
        "opening": min(BackwardPasses.current().first_epochs.values(), default=0),
        "batches": len(saved),
        "feedable": bool(saved) and all(batch["opening"] is not None for batch in saved),
        "weights": file,
        "no_weights": no_weights,
        "seconds": current_session().progress.seconds(),
        "sources": source_digests(),
    }
    current_session().writer.save(
        "capsule.json",
        {"rank": current_session().progress.rank(), "step": step, "capsule": described},
    )


def _distinct(chosen: list[BackwardPass]) -> list[BatchRecord]:
    return list({id(batch): batch for made in chosen for batch in made.batches if batch}.values())


def _batches(deliveries: list[BatchRecord], device_failed: bool) -> list[dict[str, Any]]:
    room, saved = min(limit(), shutil.disk_usage(FOLDER).free // SPARE_DISK), []
    for delivery in deliveries:
        leaves = delivery.leaves()
        if device_failed and not all(getattr(item, "is_cpu", True) for _, item in leaves or ()):
            leaves = None  # the loader made them on the device
        room -= sum(size_of(item) for _, item in leaves or ())
        saved.append(
            {
                "loader": delivery.loader.signature,
                "opening": BackwardPasses.current().first_epochs.get(delivery.loader.signature),
                "length": datasets.length(delivery.loader),
                "indices": _plain_indices(delivery.indices),
                "keys": delivery.keys,
                "place": [delivery.worker, delivery.number],
                # Without its values a batch is made again from its indices.
                "leaves": [(path, on_host(item)) for path, item in leaves]
                if leaves and room > 0
                else None,
            }
        )
    return saved


def _plain_indices(indices: Any) -> Any:
    if isinstance(indices, (Integral, str)):
        return indices if isinstance(indices, str) else int(indices)
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(listed, (list, tuple)):
        plain = [_plain_indices(index) for index in listed]
        return None if None in plain else type(listed)(plain)
    return listed if type(listed) is int else None


def _save_weights(rank_name: str) -> tuple[str | None, str]:
    named = weights.named_tensors()
    size = sum(map(size_of, named.values()))
    if weights.are_sharded(named):
        return None, "they are sharded"
    if size > limit():
        return None, f"their {size / 2**20:,.0f} MiB exceed the limit of {limit() / 2**20:,.0f} MiB"
    if size * SPARE_DISK > shutil.disk_usage(FOLDER).free:
        return None, "disk space is short"
    if why_not := _runs_are_full(size):
        return None, why_not
    file = "weights.pt" if weights.are_replicated(named) else f"weights-{rank_name}.pt"
    if file == "weights.pt" and not _claim(f"claim-{current_session().progress.steps}"):
        return file, ""
    _write({name: on_host(tensor) for name, tensor in named.items()}, file)
    return file, ""


def _runs_are_full(size: int) -> str:
    """Why weights of this size do not fit beside the earlier runs, if they do not."""
    record = os.path.dirname(FOLDER)
    run = os.path.dirname(record)
    in_home = os.path.basename(os.path.dirname(run)) == RUNS_FOLDER
    top = os.path.dirname(run) if in_home else run  # `--out` may hold the user's files too
    patterns = ("*/*", "*/record-*/*", "*/record-*/capsule/*")
    used, total = 0, int(os.environ.get(RUNS_BYTES) or sys.maxsize)
    for pattern in patterns if in_home else [each[2:] for each in patterns[1:]]:
        for path in glob.iglob(os.path.join(glob.escape(top), pattern)):
            with contextlib.suppress(OSError):
                used += 0 if path.startswith(record + os.sep) else os.lstat(path).st_size
    return (
        f"with them the runs in {os.path.basename(top)}/ would exceed {total / 2**20:,.0f} MiB."
        " To make room, delete old runs there or raise `runs-limit-mib`"
    ) * (used + size > total)


def _claim(name: str) -> bool:
    try:
        os.close(os.open(os.path.join(FOLDER, name), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


def _write(content: object, name: str) -> None:
    draft = os.path.join(FOLDER, f"{name}.draft")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            torch.save(content, file)
        os.replace(draft, os.path.join(FOLDER, name))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def wait_for_peers() -> None:
    """A launcher ends every rank as soon as one exits, so the first must let the others save."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or current_session().progress.world())
    started = time.monotonic()
    while ranks > 1 and limit() and os.path.isdir(FOLDER):
        done = sum(
            name.endswith(".capsule.json") for name in os.listdir(current_session().writer.folder)
        )
        writing = any(name.endswith(".draft") for name in os.listdir(FOLDER))
        if done >= ranks or time.monotonic() - started > (
            WEIGHT_SECONDS if writing else PEER_SECONDS
        ):
            return
        time.sleep(0.02)


def source_digests() -> dict[str, str]:
    """To tell, at a replay, whether the code has been edited."""
    files = {
        file: name
        for name, module in list(sys.modules.items())
        if type(module) is type(sys) and isinstance(file := vars(module).get("__file__"), str)
    }
    digests = {}
    for file in [file for file, name in files.items() if is_own_file(file, name)][:MAX_SOURCES]:
        with contextlib.suppress(OSError), open(file, "rb") as source:
            digests[os.path.abspath(file)] = hashlib.sha256(source.read()).hexdigest()
    return digests


class Capsules(SessionState):
    def __init__(self) -> None:
        # Harmful non-finite values that the job has not got over. An error then gets no capsule.
        self.non_finite: set[Any] = set()
