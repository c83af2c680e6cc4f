"""Hugging Face accelerate, which wraps the job's loaders and optimizers."""

from types import FrameType

from ..core.integration import Integration


class Accelerate(Integration):
    packages = ("accelerate",)
    reads_ahead = True
    loader_module = "accelerate.data_loader"

    def loads_state_itself(self, caller: FrameType) -> bool:
        """Its wrapper loads an optimizer's own state, to move it to the device."""
        module = caller.f_globals.get("__name__")
        return module == "accelerate.optimizer" and caller.f_code.co_name == "__init__"
