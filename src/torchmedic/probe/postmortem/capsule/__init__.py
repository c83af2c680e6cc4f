"""Saves what `torchmedic replay` needs to repeat a fault. It is loaded only after one."""
