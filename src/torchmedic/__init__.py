"""Finds out why a PyTorch training run failed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchmedic.model.version import __version__ as __version__

if TYPE_CHECKING:
    from torchmedic.api import explain
    from torchmedic.api.timeline import memory_timeline
    from torchmedic.api.watching import Watch, watch
    from torchmedic.model.errors import TorchmedicError
    from torchmedic.model.findings import Diagnosis, Finding
    from torchmedic.probe.any_rank import any_rank

__all__ = [
    "Diagnosis",
    "Finding",
    "TorchmedicError",
    "Watch",
    "any_rank",
    "explain",
    "memory_timeline",
    "watch",
]

_HOMES = {
    "Diagnosis": "model.findings",
    "Finding": "model.findings",
    "TorchmedicError": "model.errors",
    "Watch": "api.watching",
    "any_rank": "probe.any_rank",
    "explain": "api",
    "memory_timeline": "api.timeline",
    "watch": "api.watching",
}


def __getattr__(name: str) -> Any:
    """Imported on use, so that the command starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext torchmedic`: diagnose each cell that fails or trains wrongly."""
    from torchmedic.api.watching import extension

    extension.load(shell)


def unload_ipython_extension(_shell: Any) -> None:
    from torchmedic.api.watching import extension

    extension.unload()
