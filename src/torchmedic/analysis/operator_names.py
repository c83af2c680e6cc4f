"""Translates the names of ATen operators into the names that users call them by."""

from __future__ import annotations

import re

_NAMES = {
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "addmm": "linear",
    "nll_loss_forward": "cross_entropy",
    "nll_loss2d_forward": "cross_entropy",
    "mm": "matmul",
    "bmm": "matmul",
    "linalg_vector_norm": "norm",
    "_to_copy": "to",
}


def operator_name(name: str) -> str:
    return _NAMES.get(name) or re.sub(r"^_foreach_|^native_|^_+|_+$", "", name)
