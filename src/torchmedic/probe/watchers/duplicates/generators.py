"""Records which random generators a loader's worker starts with, and which it draws from."""

from __future__ import annotations

import ast
import itertools
import random
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import torch

from ...core.own_code import Site, frame_at
from ...core.watcher import Watcher
from ...introspect import source
from ...schema.duplicates import GeneratorDraws, WorkerSamples
from . import DRAWS

BATCHES = 2  # a stream may shuffle once, at its start, and rightly alike in every worker
MAX_VISITS, MAX_ITEMS, MAX_DEPTH = 400, 32, 6
SEARCHED_WORDS = (1 << 12, 1 << 18)  # of a Mersenne Twister's output, for where it has got to
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_NOISE_FUNCTIONS = {"normal", "standard_normal", "uniform", "randn", "rand", "gauss", "randn_like"}


class FoundGenerator(NamedTuple):
    name: str  # as the job calls it
    generator: Any
    holder: Any = None  # the object, or the module's globals, that has it under `key`
    key: str = ""
    augments: bool = False  # judging by its holder's name and code


class RngState(NamedTuple):
    kind: Literal["twister", "seeded", "other"]
    seed: Any  # what only seeding changes, if anything
    rest: Any


def record_draws(watcher: Watcher, fetcher: Any, worker: int) -> None:
    """Called after `worker_init_fn`, and before the first sample."""
    found = [*_global_generators(), *_held_by(fetcher.dataset, fetcher.collate_fn)]
    states = [[_state(each.generator) for each in found]]

    def fetched(*_: object) -> None:
        states.append([_state(each.generator) for each in found])
        if len(states) > BATCHES:
            unwrap()
        draws = (_draws(each, *history) for each, *history in zip(found, *states, strict=True))
        samples = WorkerSamples(worker=worker, draws=tuple(filter(None, draws)))
        watcher.session.writer.save(DRAWS, samples)

    unwrap = watcher.wrap(fetcher, "fetch", after=fetched)


def _draws(
    found: FoundGenerator, start: RngState, after: RngState, later: RngState | None = None
) -> GeneratorDraws | None:
    if after == start:
        return None
    return GeneratorDraws(
        name=found.name,
        start=zlib.crc32(repr(start).encode()),
        after=zlib.crc32(repr(after).encode()),
        continued=_continues(start, after),
        again=later is not None and later != after,
        augments=found.augments,
        is_global=found.holder is None,
        made=frame_at(_assigned_at(found)),
    )


def _global_generators() -> Iterator[FoundGenerator]:
    yield FoundGenerator("torch", torch.default_generator)
    yield FoundGenerator("random", random)
    if numpy_random := sys.modules.get("numpy.random"):
        yield FoundGenerator("numpy.random", numpy_random)


def _held_by(dataset: Any, collate: Any) -> Iterator[FoundGenerator]:
    """Search attributes, short lists and the globals that methods name, breadth first."""
    waiting = deque([(dataset, 0, False), (collate, 0, True)])
    seen = {id(torch.default_generator)}
    for _ in range(MAX_VISITS):
        if not waiting:
            return
        thing, depth, augments = waiting.popleft()
        codes = (function.__code__ for function in _own_functions(thing))
        augments |= any(_NOISE_FUNCTIONS & set(code.co_names) for code in codes)
        for holder, key, inner in _members(thing):
            if id(inner) in seen or type(inner) in (int, float, str, bool, type(None)):
                continue
            seen.add(id(inner))
            below = augments or bool(re.search(r"(?i)transform|aug|noise", key))
            if _is_generator(inner):
                owner = "" if type(holder) in (dict, list, tuple) else f"{type(holder).__name__}."
                name = owner + (key or type(inner).__name__)
                yield FoundGenerator(name, inner, holder, key, below)
            elif depth < MAX_DEPTH:
                waiting.append((inner, depth + 1, below))


def _own_functions(thing: Any) -> list[FunctionType]:
    if type(thing) is MethodType:
        thing = thing.__func__
    kinds = type(thing).__mro__
    methods = (vars(kind).get(name) for kind in kinds for name in _METHODS)
    functions = (each for each in (thing, *methods) if type(each) is FunctionType)
    return [each for each in functions if source.defined_at(each)]


def _members(thing: Any) -> Iterator[tuple[Any, str, Any]]:
    if type(thing) in (list, tuple):
        yield from ((thing, "", each) for each in thing if len(thing) <= MAX_ITEMS)
    elif isinstance(thing, dict):
        items = dict.items(thing) if dict.__len__(thing) <= MAX_ITEMS else ()
        yield from ((thing, key, each) for key, each in items if type(key) is str)
    elif not issubclass(type(thing), (ModuleType, type, torch.Tensor)):
        held = itertools.islice(source.stored(thing).items(), MAX_VISITS)
        yield from ((thing, str(key), each) for key, each in held)
        if type(thing) is MethodType:
            yield thing, "", thing.__self__
        for function in _own_functions(thing):
            names = function.__globals__
            yield from ((names, n, names[n]) for n in function.__code__.co_names if n in names)


def _is_generator(thing: Any) -> bool:
    kind = type(thing)
    if kind.__module__.startswith("numpy.random"):
        return kind.__name__ in ("Generator", "RandomState")
    return kind is random.Random or (kind is torch.Generator and thing.device.type == "cpu")


def _state(generator: Any) -> RngState:
    if type(generator) is torch.Generator:
        return RngState("seeded", generator.initial_seed(), generator.get_state().tolist())
    if generator is random or type(generator) is random.Random:
        return RngState("twister", None, generator.getstate()[1])
    if hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    inner = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in state["state"].items()}
    if state["bit_generator"] == "MT19937":
        return RngState("twister", None, (*inner["key"], inner["pos"]))
    stream = inner.get("inc", inner.get("key"))
    return RngState("seeded" if stream else "other", stream, inner)


def _continues(start: RngState, after: RngState) -> bool:
    """Whether it was only drawn from. A dataset may also seed it anew for each sample."""
    if start.kind != "twister":
        return bool(start.kind == "seeded" and start.seed == after.seed)
    upcoming = _twister_output(after.rest, 4)
    return any(upcoming in _twister_output(start.rest, words) for words in SEARCHED_WORDS)


def _twister_output(state: tuple[int, ...], words: int) -> bytes:
    twister = random.Random(0)
    twister.setstate((3, state, None))
    return twister.getrandbits(32 * words).to_bytes(4 * words, "little")


def _assigned_at(found: FoundGenerator) -> Site | None:
    scopes: list[tuple[str, ast.AST]] = []
    if type(found.holder) is dict and type(file := found.holder.get("__file__")) is str:
        scopes.append((file, source.tree(file)))
    for kind in type(found.holder).__mro__:
        scopes += filter(None, [source.definition(vars(kind).get("__init__"))])
    for file, scope in scopes:
        for statement in source.statements(scope):
            stored = (n for n in source.nodes(statement) if type(getattr(n, "ctx", 0)) is ast.Store)
            if any(getattr(node, "attr", getattr(node, "id", 0)) == found.key for node in stored):
                return Site(file, statement.lineno, getattr(scope, "name", "<module>"))
    return None
