"""DeepSpeed, whose engine scales the loss and steps the optimizer."""

from types import FrameType
from typing import Any

from ..core import events
from ..core.integration import Declined, Integration
from ..core.watcher import Watcher


class DeepSpeed(Integration):
    packages = ("deepspeed",)
    patched_module = "deepspeed.runtime.engine"
    shard_attributes = ("ds_id",)

    def install(self, watcher: Watcher, module: Any) -> None:
        """In fp16 the engine scales the loss by itself."""
        engine, publish = getattr(module, "DeepSpeedEngine", None), watcher.session.publish
        if not hasattr(engine, "backward"):
            raise Declined("this version has no `DeepSpeedEngine.backward`")

        def backward_starting(args: events.Args, keywords: events.Keywords) -> None:
            publish(events.loss_scaled, args[1] if len(args) > 1 else keywords.get("loss"), None)

        watcher.wrap(engine, "backward", before=backward_starting)
        if hasattr(engine, "scale"):
            watcher.wrap(
                engine, "scale", after=lambda a, out: publish(events.loss_scaled, a[1], out)
            )

    def part_of_step(self, caller: FrameType) -> object:
        """ZeRO steps the optimizer once for each group of weights."""
        module = str(caller.f_globals.get("__name__"))
        if caller.f_code.co_name == "_optimizer_step" and module.startswith("deepspeed."):
            return caller.f_locals.get("group_no", caller.f_locals.get("sub_group_id"))
        return None
