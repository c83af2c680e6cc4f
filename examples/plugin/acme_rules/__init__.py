"""A plug-in for torchmedic: the failures of an imaginary team's own tools."""
