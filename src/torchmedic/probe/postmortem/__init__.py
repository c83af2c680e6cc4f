"""Examines an exception. Only `recorder` is loaded before there is one."""

from typing import Any

Record = dict[str, Any]
