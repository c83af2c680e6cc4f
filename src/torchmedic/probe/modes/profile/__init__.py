"""Measures where a few steps spend their time and their memory."""

from __future__ import annotations

from ...core.watcher import Watcher


def install(watcher: Watcher) -> None:
    from .schedule import ProfileSchedule

    ProfileSchedule(watcher).install()
