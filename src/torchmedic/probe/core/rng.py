"""Random generators' states, as plain data and tensors."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from .session import SessionState

State = dict[str, Any]


def snapshot() -> State:
    """Python's and NumPy's take fifty times as long as torch's."""
    state: State = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()  # a seed and an offset, kept on the host
        if len(generators := torch.cuda.default_generators) > 1:  # a model may span several
            state["cuda_devices"] = [generator.get_state() for generator in generators]
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = numpy_random.get_state()
    return state


def portable(state: State | torch.Tensor | None) -> State:
    """To save time, `state` may be torch's alone."""
    if not isinstance(state, dict):
        return {} if state is None else {"torch": state}
    if isinstance(state.get("numpy"), tuple):
        name, key, *rest = state["numpy"]
        return {**state, "numpy": [name, key.tolist(), *rest]}
    return {name: part for name, part in state.items() if name != "numpy"}


def restore(state: State) -> None:
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        others = zip(torch.cuda.default_generators, state.get("cuda_devices", ()), strict=False)
        for generator, saved in others:
            generator.set_state(saved)
        torch.cuda.set_rng_state(state["cuda"])
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(tuple(state["numpy"]))


class InitialState(SessionState):
    """An unseeded script is replayed from the states that it happened to start with."""

    def __init__(self) -> None:
        self.state = snapshot()
