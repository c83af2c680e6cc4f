"""Finds the user's frames and modules in a trace that was recorded with `with_stack=True`."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from torchmedic.probe.schema.profile import SourceLine
from torchmedic.sources.ownership import is_own

MODULE = "nn.Module: "
MAX_DEPTH = 40  # frames or modules; recursion would make every stack huge

_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.+)")
# The profiler cuts `site-packages` off a path, so a library is known only by its name.
_LIBRARY = re.compile(
    r"(?:torch(?:vision|audio|text|data|metrics|rec|ao|gen|medic|_\w+)?|functorch|triton|numpy"
    r"|scipy|pandas|sklearn|PIL|cv2|h5py|pyarrow|fsspec|sympy|mpmath|networkx|einops|tqdm|rich"
    r"|transformers|tokenizers|accelerate|datasets|diffusers|peft|trl|timm|safetensors|bitsandbytes"
    r"|huggingface_hub|(?:pytorch_)?lightning\w*|deepspeed|megatron|apex|fairscale|xformers|fastai"
    r"|flash_attn|transformer_engine|fbgemm_gpu|vllm|ray|hydra|omegaconf|click|fire|absl|wandb"
    r"|mlflow|tensorboardX?|google|albumentations|webdataset|monai|mmengine|ultralytics|ignite"
    r"|composer|IPython|ipykernel\w*|traitlets|tornado|zmq|_?pytest|pluggy|typing_extensions"
    r"|packaging|psutil|requests|urllib3|yaml|jinja2|filelock|optree|_distutils_hack)"
)


class CodeContext(NamedTuple):
    modules: tuple[str, ...] = ()  # outermost first, like `sites`
    sites: tuple[SourceLine, ...] = ()
    exact: bool = False  # the sites are a whole stack, and their lines are the calls' own

    @property
    def module(self) -> str | None:
        return ".".join(self.modules) or None

    def enter(self, inner: CodeContext) -> CodeContext:
        sites = inner.sites if inner.exact else (self.sites + inner.sites)[-MAX_DEPTH:]
        return CodeContext((self.modules + inner.modules)[:MAX_DEPTH], sites, inner.exact)


NO_CONTEXT = CodeContext()


def of_function(name: str, own_packages: tuple[str, ...]) -> CodeContext | None:
    """Returns the context of a Python function event, or None for a library's function."""
    if name.startswith(MODULE):
        return CodeContext(modules=(name.removeprefix(MODULE).replace(".", "_"),))
    site = _own_site(name, own_packages)
    return CodeContext(sites=(site,)) if site else None


def of_stack(stack: str, own_packages: tuple[str, ...]) -> CodeContext | None:
    """Parses an operator's "Call stack", which starts with the innermost frame."""
    if MODULE in stack or "<built-in" in stack:  # only a copy of the Python tracer's own events
        return None
    sites = filter(None, (_own_site(frame, own_packages) for frame in stack.split(";")[::-1]))
    return CodeContext(sites=tuple(sites)[-MAX_DEPTH:], exact=True)


def _own_site(frame: str, own_packages: tuple[str, ...]) -> SourceLine | None:
    found = _FRAME.fullmatch(frame.strip())
    if not found:
        return None
    path = found[1]
    package = re.split(r"[/\\]", path)[0].removesuffix(".py")
    if package not in {name.replace("-", "_").partition(".")[0] for name in own_packages}:
        library = package in sys.stdlib_module_names or _LIBRARY.fullmatch(package)
        if library or not is_own(path, own_packages):
            return None
    return SourceLine(file=path, line=int(found[2]), function=found[3])
