"""Runs inside a relaunched job: hands it the capsule, traces one step, and exits."""

from .session import install as install
