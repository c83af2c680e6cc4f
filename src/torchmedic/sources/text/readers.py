"""What every log is read for, besides tracebacks and anchored lines."""

from __future__ import annotations

from torchmedic.sources.text.exits import Exits
from torchmedic.sources.text.forward_calls import ForwardCalls
from torchmedic.sources.text.function_tables import FunctionTables
from torchmedic.sources.text.layers import Layers
from torchmedic.sources.text.operator_tables import OperatorTables
from torchmedic.sources.text.phase_tables import PhaseTables
from torchmedic.sources.text.position_lines import PositionLines
from torchmedic.sources.text.reader import Reader
from torchmedic.sources.text.recompiles import Recompiles
from torchmedic.sources.text.series import NonFiniteValues
from torchmedic.sources.text.settings import Settings
from torchmedic.sources.text.stacks import Stacks
from torchmedic.sources.text.watchdog import Watchdog


def other_readers(own_packages: tuple[str, ...]) -> list[Reader]:
    return [
        Stacks(own_packages),
        Exits(),
        Layers(),
        Settings(),
        FunctionTables(),
        OperatorTables(),
        PhaseTables(),
        Recompiles(own_packages),
        Watchdog(own_packages),
        PositionLines(),
        NonFiniteValues(),
        ForwardCalls(own_packages),
    ]
