"""What a model that DDP wraps is given in its first training passes.

The model's inputs count, not the loader's batches: a loop may give each rank a slice of one batch.
And only DDP's ranks should differ: tensor- and pipeline-parallel ranks rightly share their data.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import distributed, nn

from ...core import device_values
from ...core.backward_passes import BackwardPasses
from ...core.own_code import frame_at, site_of
from ...core.session import current_session
from ...core.sheet import Sheet
from ...core.watcher import Watcher
from ...introspect import datasets
from ...postmortem import Record
from ..numerics import sentry
from . import digests

PASSES = 6
MAX_CALLS = 256  # a wrapper may be there for evaluation alone
_HOOKED = "_pre_forward"  # private; it runs outside any compiled graph


class Inputs:
    def __init__(self, watcher: Watcher) -> None:
        self._owner = nn.parallel.DistributedDataParallel
        self._model = self._calls = 0
        self._record: Record = {"inputs": []}
        self._sheet = Sheet("inputs")
        if hasattr(self._owner, _HOOKED):
            watcher.wrap(self._owner, _HOOKED, before=self._called)
            self._wrapper = vars(self._owner)[_HOOKED]
            watcher.at_end(self._write)

    def _called(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        wrapper, record = args[0], self._record
        self._calls += 1
        if len(record["inputs"]) >= PASSES or self._calls > MAX_CALLS:
            if vars(self._owner).get(_HOOKED) is self._wrapper:
                setattr(self._owner, _HOOKED, vars(self._wrapper)["__wrapped__"])
                self._write()
            return
        trains = torch.is_grad_enabled() and wrapper.training
        if not trains or self._model not in (0, id(wrapper)) or device_values.is_capturing():
            return
        if not self._model:
            self._model = id(wrapper)
            record.update(
                group=distributed.get_process_group_ranks(wrapper.process_group),
                forward=frame_at(site_of(sys._getframe())),
                has_dropout=any(map(_drops_out, wrapper.modules())),
                origin={"step": current_session().progress.steps},
            )
        record["inputs"].append(digests.of_tensors([*args[1:], *keywords.values()]))
        if BackwardPasses.current().epochs and "loader" not in record:
            feed = BackwardPasses.current().epochs[0].loader
            record["loader"] = datasets.loader_record(feed, datasets.first_index(feed))

    def _write(self) -> None:
        if len(self._record.get("group", ())) > 1:
            self._record.setdefault("losses", [loss for _, loss in list(sentry.losses)[:PASSES]])
            self._sheet.write([self._record])


def _drops_out(module: nn.Module) -> bool:
    rates = (vars(module).get(name) for name in ("p", "dropout", "drop_prob"))
    return module.training and any(type(rate) is float and rate > 0 for rate in rates)
