"""What a fault leaves for `torchmedic replay`. Loaded only after one."""
