"""Every fact that the probe writes. The rest of torchmedic reads the same classes."""
