"""Loads a pickle that holds only numbers, text, lists, tuples and dicts. It can run no code.

It can still take any time and memory, or crash: call it only through `isolation.call`.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, NoReturn


class RunsCode(ValueError):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RunsCode("the pickle holds more than plain data: loading it would run code")


def load_plain(data: bytes) -> Any:
    """Returns the data. Raises ValueError if the pickle is damaged or would run code."""
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except (RunsCode, MemoryError):
        raise
    except Exception as error:  # damage raises nearly any type
        raise ValueError(f"the pickle is cut short or damaged ({type(error).__name__})") from None
