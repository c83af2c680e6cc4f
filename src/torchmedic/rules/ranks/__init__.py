"""Failures and silent faults of distributed jobs."""
