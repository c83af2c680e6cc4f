"""The base of every fact: frozen data that costs the job next to nothing to define or make.

A record is a dataclass, so mypy checks it and msgspec decodes it. Its methods are shared, since
generating them for each class would add 0.1 s to every start.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda kind: kind


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    _values: ClassVar[Callable[[Any], object]]
    _factories: ClassVar[list[tuple[str, Callable[[], object]]]]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # else `dataclass` works out a signature
        made: Any = dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True)(cls)
        cls._values = operator.attrgetter(*made.__dataclass_fields__)
        factories = ((each.name, each.default_factory) for each in dataclasses.fields(made))
        cls._factories = [(name, make) for name, make in factories if callable(make)]

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)  # the class holds the defaults
        for name, make in self._factories:
            vars(self).setdefault(name, make())

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(name)

    def __eq__(self, other: object) -> bool:
        kind = type(self)
        return type(other) is kind and kind._values(self) == kind._values(other)

    def __hash__(self) -> int:
        return hash(type(self)._values(self))

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({given})"
