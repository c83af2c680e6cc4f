"""The range test, and the way in which a worker's error reaches its parent."""

import pytest
import torch

from torchmedic.probe.introspect.limits import Limit
from torchmedic.probe.schema.base import Frame, Layer
from torchmedic.probe.schema.decoding import from_json
from torchmedic.probe.schema.error_context import ErrorContext
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.record import to_json

INF = float("inf")


@pytest.mark.parametrize(
    ("limit", "tensor", "offenders"),
    [
        (Limit("label", 3, ignored=-100), torch.tensor([0, 3, -100, -1]), [3, -1]),
        (Limit("index", 3, lowest=-3), torch.tensor([-4, -3, 2, 3]), [-4, 3]),
        (Limit("embedding", 300), torch.tensor([44, 255], dtype=torch.uint8), []),
        (Limit("probability"), torch.tensor([0, 1, 1.5, -INF]), [1.5, -INF]),
        (Limit("finite"), torch.tensor([1, -INF]), [-INF]),
        (Limit("nan"), torch.tensor([1, -INF]), []),
    ],
)
def test_a_limit_finds_the_values_that_it_refuses(limit, tensor, offenders):
    assert limit.offenders(tensor).tolist() == offenders


def test_nested_records_are_read_back_from_json():
    frame = Frame(file="train.py", line=3, span=(4, 9))
    context = ErrorContext(
        layers=(Layer(path="fc", kind="Linear", built=frame),), bad_samples=(1, "a")
    )
    cause = Raised(type="KeyError", message="", frames=(frame,), context=ErrorContext())
    raised = Raised(type="ValueError", message="bad", cause=cause, context=context)
    assert from_json(Raised, to_json(raised)) == raised
