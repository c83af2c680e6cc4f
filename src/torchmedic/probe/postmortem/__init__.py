"""Examines an exception. Only `recorder` is loaded before there is one."""
