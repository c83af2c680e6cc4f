"""The job cannot take the probe for a debugger, and its own tracer goes on working."""

import sys
from sys import gettrace

import torch
from scenario import batches, faulty, fit, healthy, mlp, sgd
from torch import nn
from torch.nn import functional as F


class Cut(nn.Module):
    def __init__(self, tracer):
        super().__init__()
        self.body, self.head, self.tracer = nn.Linear(6, 6), nn.Linear(6, 3), tracer

    def forward(self, x):
        assert sys.gettrace() is gettrace() is self.tracer
        assert sys.getprofile() is None
        hidden = self.body(x).detach()  # <-
        return self.head(hidden)


def count_lines(lines):
    def tracer(frame, event, _):
        if frame.f_code is Cut.forward.__code__:
            lines.extend([frame.f_lineno] * (event == "line"))
            return tracer
        return None

    return tracer


@faulty("params-not-updated", module="body")
def no_tracer_is_seen():
    real, model = sys.gettrace, Cut(None)
    fit(model, sgd(model))
    model.eval()
    model(torch.randn(2, 6))
    assert sys.gettrace is gettrace is real


@faulty("params-not-updated", module="body")
def a_cut_under_coverage():
    lines = []
    model = Cut(count_lines(lines))
    sys.settrace(model.tracer)
    fit(model, sgd(model))
    assert len(lines) == 12 * 4


@faulty("params-not-updated", module="body")
def a_debugger_attaches_while_a_pass_is_traced():
    lines, model = [], Cut(None)
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        if step == 2:
            model.tracer = count_lines(lines)
            sys.settrace(model.tracer)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert len(lines) == 10 * 4


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x))  # <-


@faulty("eval-mode-while-training", "F.dropout")
def dropout_under_a_debugger():
    sys.settrace(lambda *_: None)
    model = Dropping(6, 3)
    fit(model, sgd(model))
    model.eval()
    with torch.no_grad():
        model(torch.randn(2, 6))


@healthy
def pairs_on_purpose_under_a_debugger():
    sys.settrace(lambda *_: None)
    model = mlp(outputs=1)
    fit(model, sgd(model), lambda out, y: (out - y[None, :]).abs().mean())
