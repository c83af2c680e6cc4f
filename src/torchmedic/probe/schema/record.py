"""The base of every fact: frozen data that costs the job next to nothing to define or make.

A record is a dataclass, so mypy checks it and msgspec decodes it. Its methods are shared, since
generating them for each class would add 0.1 s to every start.
"""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing import dataclass_transform  # from Python 3.11
else:

    def dataclass_transform(**_):
        return lambda kind: kind


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    _defaults: ClassVar[dict[str, Any]]  # of every field, in order
    _factories: ClassVar[dict[str, Callable[[], object]]]
    _required: ClassVar[set[str]]
    _values: ClassVar[Callable[[Any], object]]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # else `dataclass` works out a signature
        made: Any = dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True)(cls)
        fields = dataclasses.fields(made)
        cls._defaults = {each.name: each.default for each in fields}
        cls._factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
        cls._required = {f.name for f in fields if f.default is f.default_factory}  # both MISSING
        cls._values = operator.attrgetter(*cls._defaults)

    def __init__(self, **fields: object) -> None:
        own = vars(self)
        own.update(self._defaults)
        for name, make in self._factories.items():
            own[name] = make()
        own.update(fields)
        if len(own) > len(self._defaults) or not self._required <= fields.keys():
            raise TypeError(f"{type(self).__name__} cannot be made from {list(fields)}")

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


def to_json(data: object) -> str:
    """Records, or plain data that holds some. Fields that have their default are left out."""
    return json.dumps(data, default=_given_fields)


def _given_fields(record: Record) -> dict[str, object]:
    defaults = record._defaults
    return {name: value for name, value in vars(record).items() if value is not defaults[name]}
