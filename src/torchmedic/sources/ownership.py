"""Tells the user's own code from a library's, by its path alone."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torchmedic.probe.schema.base import Frame

BRIEF_FRAMES = 20

_INSTALLED = r".*(?:(?:site|dist)-packages|\.egg|__pypackages__/[^/]+/lib)/"
_LIBRARY = (
    # The standard library, on POSIX, on Windows and in the shortened forms of pastes.
    r"(?:^|/)lib(?:64)?/(?:python|pypy)\d[\d.]*t?/"
    r"|(?i:(?:conda\d?|forge\d?|python[\d.]*(?:-\d+)?|python\.3[^/]*|envs/[^/]+|venv)/lib/)"
    r"|(?:^|/)(?:multiprocessing|concurrent/futures|importlib|asyncio)/\w+\.py$"
    r"|(?:^|/)(?:runpy|threading|contextlib|subprocess)\.py$"
    # A checkout of torch, or a path cut short.
    r"|(?:^|/)torch/(?:_\w+|nn|autograd|cuda|distributed|optim|utils|amp|fx|jit|onnx|profiler"
    r"|backends|export|ao|distributions|serialization|functional|tensor|storage|hub|overrides)[/.]"
    r"|(?:^|/)src/(?:transformers|accelerate|diffusers|peft|datasets|lightning)/"
    r"|/torchmedic/(?:probe|cli|supervisor)/"
    # Generated code, debuggers, console scripts and compiled extensions.
    r"|/torchinductor_[^/]*/|^<(?!ipython-input|command-|stdin>|cell|python-input)"
    r"|/(?:debugpy|pydevd?|_pydev_\w+)/|(?:^|/)(?:bin|Scripts)/(?:[^/.]+|[^/]+-script\.py)$"
    r"|\.(?i:exe)/__main__\.py$|\.(?:pyx|pxi|pxd|c|cc|cpp|h)$"
)


def is_own(path: str, own_packages: Iterable[str] = ()) -> bool:
    """`own_packages` are installed packages that count as the user's code."""
    path = re.sub(r"[\\/]+", "/", path)
    if installed := re.match(_INSTALLED, path):
        inside = path[installed.end() :].removesuffix(".py") + "/"
        folders = (name.replace("-", "_").replace(".", "/") + "/" for name in own_packages)
        return inside.startswith(tuple(folders))
    return not re.search(_LIBRARY, path)


def is_probe(file: str) -> bool:
    return "/torchmedic/probe/" in file.replace("\\", "/")


def brief(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """The user's own frames, and of each run of library frames the first and the last."""
    every = list(frames)
    last = len(every) - 1
    return tuple(
        frame
        for at, frame in enumerate(every)
        if frame.own
        or at == last
        or (at and every[at - 1].own and frame.function != "wrapper")
        or (
            frame.function in ("backward", "forward", "_next_data", "destroy_process_group")
            and frame.within("torch/autograd/", "nn/parallel/", "utils/data/", "torch/distributed/")
        )
    )[-BRIEF_FRAMES:]
