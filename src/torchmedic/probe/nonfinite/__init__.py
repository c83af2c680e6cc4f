"""Follows what a job does about a non-finite value. Loaded only once there may be one."""
