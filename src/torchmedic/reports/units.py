"""The formats of `model.units` that reports use."""

from torchmedic.model.units import figure, percent, size, size_unit, time, time_unit

__all__ = ["figure", "percent", "size", "size_unit", "time", "time_unit"]
