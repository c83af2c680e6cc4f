"""Runs inside a relaunched job: hands it the capsule, traces one step, and exits."""

from .controller import install as install
