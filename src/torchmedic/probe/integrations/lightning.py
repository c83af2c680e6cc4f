"""Lightning, under both of its names."""

import linecache
import re

from ..core.integration import Integration
from ..core.own_code import Site


class Lightning(Integration):
    packages = ("lightning", "pytorch_lightning")
    reads_ahead = True

    def hides_ddp_error(self, message: str) -> bool:
        return "LightningModule" in message

    def line_of_option(self, option: str, module: str, call: Site) -> Site | None:
        """It acts in `fit` on the options that were given where the trainer was built."""
        lines = linecache.getlines(call.file) if "lightning" in module else []
        given = re.compile(rf"[^#]*\b{option}\s*=\s*(?!\s|False\b)")
        found = [number for number, text in enumerate(lines, 1) if given.match(text)]
        return Site(call.file, min(found, key=lambda n: abs(n - call.line)), "") if found else None
