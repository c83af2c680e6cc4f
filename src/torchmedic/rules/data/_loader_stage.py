"""Finds out from an exception whether a DataLoader was loading a sample or collating a batch."""

from __future__ import annotations

from typing import Literal

from torchmedic.probe.schema.errors import Raised


def stage_of(raised: Raised) -> Literal["sample", "collate", "idle"] | None:
    if raised.context and raised.context.loading:
        return None if raised.context.loading.worker_died else raised.context.loading.stage
    for frame in raised.frames:
        in_loader = frame.within("torch/utils/data/")
        if in_loader and (frame.within("collate.py") or frame.function == "default_collate"):
            return "collate"
        if in_loader and frame.function == "fetch" and "collate_fn(data)" in frame.code:
            return "collate"
        if in_loader and ("dataset[" in frame.code or "dataset_iter)" in frame.code):
            # Old versions load and collate in one line.
            if "collate_fn(" not in frame.code or frame.function == "<listcomp>":
                return "sample"
        elif in_loader and "__getitems__(" in frame.code:
            return "sample"
    getter = raised.calls("__getitem__", "__iter__")
    loader = raised.via == "worker" or raised.passes("torch/utils/data/_utils/fetch.py")
    return "sample" if getter and loader and not raised.calls("collate_fn") else None
