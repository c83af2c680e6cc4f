"""FSDP: both of torch's, and fairscale's."""

from ..core.integration import Integration


class Fsdp(Integration):
    packages = ("torch.distributed.fsdp", "torch.distributed._composable", "fairscale")
    wrappers = (("FullyShardedDataParallel", "_fsdp_wrapped_module"),)
    shard_attributes = ("_is_flat_param", "_fsdp_flattened")
