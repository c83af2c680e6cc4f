"""The probe's other uses: a relaunch for `replay`, `check` or `profile`, and `watch`."""
