"""The folders that stay writable under Landlock, because compilers and native code fill them."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path


def private_temp(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Returns variables that give the job its own temp folder, and keep a warm compile cache."""
    temp = scratch / "tmp"
    temp.mkdir()
    variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temp))
    for name, folder in _compile_caches(environment).items():
        variables[name] = str(folder if _is_only_a_cache(folder, environment) else temp / name)
    return variables


def folders(environment: Mapping[str, str]) -> list[str]:
    return [*_usable(_compile_caches(environment).values(), environment), *downloads(environment)]


def downloads(environment: Mapping[str, str]) -> list[str]:
    """Returns the download caches. The job may add to them, but not change what they hold."""
    get, cache = environment.get, _user_cache(environment)
    hugging_face = Path(get("HF_HOME") or cache / "huggingface")
    candidates = [
        Path(get("TORCH_HOME") or cache / "torch", "hub"),
        Path(get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or hugging_face / "hub"),
        Path(get("HF_DATASETS_CACHE") or hugging_face / "datasets"),
        Path(get("HF_MODULES_CACHE") or hugging_face / "modules"),
    ]
    return _usable(candidates, environment)


def _usable(candidates: Iterable[Path], environment: Mapping[str, str]) -> list[str]:
    return [os.path.realpath(path) for path in candidates if _is_only_a_cache(path, environment)]


def _compile_caches(environment: Mapping[str, str]) -> dict[str, Path]:
    home, temp = _home(environment), environment.get("TMPDIR") or tempfile.gettempdir()
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": Path(temp, f"torchinductor_{_user_name()}"),
        "TRITON_CACHE_DIR": home / ".triton" / "cache",
        "TORCH_EXTENSIONS_DIR": _user_cache(environment) / "torch_extensions",
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
    }
    return {name: Path(environment.get(name) or path) for name, path in defaults.items()}


def _is_only_a_cache(folder: Path, environment: Mapping[str, str]) -> bool:
    """Whether it is safe to write to: `HF_HUB_CACHE=.` must not open the whole project."""
    if not os.path.isdir(folder):
        return False
    protected = (Path.cwd(), _home(environment).resolve(), Path(tempfile.gettempdir()).resolve())
    return not any(path.is_relative_to(folder.resolve()) for path in protected)


def _home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or os.path.expanduser("~"))


def _user_cache(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or _home(environment) / ".cache")


def _user_name() -> str:
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"
