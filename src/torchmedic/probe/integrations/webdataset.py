"""WebDataset, whose samples have keys that `to_tuple` drops."""

import functools
import sys
from typing import Any

from ..core.events import Args
from ..core.integration import Integration
from ..core.probe_frames import calling_frame
from ..core.watcher import Watcher

MAX_KEYS = 16384  # of one batch
# The stages that may follow `to_tuple` and still leave its samples in their order.
_KEEP_ORDER = {"_map", "_map_tuple", "_batched"}


class WebDataset(Integration):
    packages = ("webdataset",)
    has_sample_keys = True
    _watcher: Watcher | None = None

    def can_reread(self, dataset: Any) -> bool:
        return type(dataset).__module__.startswith("webdataset.")

    def follow_keys(self, dataset: Any, keys: list[str]) -> int | None:
        if not isinstance(dataset, sys.modules["webdataset"].DataPipeline):
            return None
        names = [getattr(getattr(stage, "f", None), "__name__", "") for stage in dataset.pipeline]
        if "_to_tuple" not in names or set(names[names.index("_to_tuple") + 1 :]) - _KEEP_ORDER:
            return None
        if self._watcher is None:  # only now, since it costs each sample a call
            self._watcher, filters = Watcher("webdataset"), sys.modules["webdataset.filters"]
            self._watcher.wrap(filters, "getfirst", after=functools.partial(_field_read, keys))
        batched = dict(zip(names, dataset.pipeline, strict=True)).get("_batched")  # the last one
        if batched is None:
            return 0
        return int(batched.args[0] if batched.args else batched.kw.get("batchsize", 20))


def _field_read(keys: list[str], args: Args, _: object) -> None:
    caller = calling_frame()  # before Python 3.12 a comprehension has a frame of its own
    names = (frame.f_code.co_name for frame in (caller, caller and caller.f_back) if frame)
    if "_to_tuple" in names and len(keys) < MAX_KEYS:
        key = str(args[0].get("__key__"))
        if keys[-1:] != [key]:  # it is called for each field
            keys.append(key)
