"""Parts of the probe, in this process."""

import gc
import importlib.util
import os
import sys
import weakref

import pytest
import torch

from torchmedic.probe.core import rng, threads, watcher
from torchmedic.probe.core.own_code import Site
from torchmedic.probe.introspect.frame_tracer import FrameTracer
from torchmedic.probe.watchers.waste import recompiles


@pytest.fixture
def checks():
    """A watcher that leaves nothing behind, and a thread that nothing else traces."""
    other = sys.gettrace()
    sys.settrace(None)
    made = watcher.Watcher("training")
    yield made
    made.session.close()
    sys.settrace(other)


def test_a_followed_function_frees_its_tensors(checks):
    tracer, logits = FrameTracer(checks), torch.zeros(3)
    alive, code = weakref.ref(logits), sys._getframe().f_code
    assert tracer.start(lambda frame, _: "logits" in frame.f_locals, lambda f: f.f_code is code)
    assert tracer.stop()
    del logits
    assert alive() is None


def test_a_function_keeps_its_variables_when_following_ends_on_its_line(checks):
    tracer, logits, code = FrameTracer(checks), torch.zeros(3), sys._getframe().f_code
    tracer.start(lambda frame, _: tracer.stop(), lambda frame: frame.f_code is code)
    assert sys.gettrace() is None
    assert len(logits) == 3


def test_following_ends_once_the_checks_have_failed(checks):
    assert FrameTracer(checks).start(lambda *_: False)
    checks.enabled = False
    (lambda: None)()
    assert sys.gettrace() is None


def test_a_recompiled_function_is_placed_without_importing_a_lazy_module(monkeypatch, tmp_path):
    (tmp_path / "lazy.py").write_text("raise RuntimeError('imported')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "lazy", module)
    assert recompiles._is_own(Site(str(tmp_path / "train.py"), 1, "forward"))


def test_the_random_state_of_each_device_is_kept(monkeypatch, tmp_path):
    """CPU generators stand in for two GPUs', behind torch.cuda's own functions."""
    generators = tuple(torch.Generator().manual_seed(seed) for seed in (1, 2))
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda.random, "current_device", lambda: 0)

    def draw():
        return [torch.rand(1, generator=each).item() for each in generators]

    torch.save(rng.portable(rng.snapshot()), tmp_path / "state.pt")
    state, first = torch.load(tmp_path / "state.pt", weights_only=True), draw()
    rng.restore(state)
    assert draw() == first
    rng.restore({"cuda": state["cuda"]})  # an older capsule, or a quick step's
    again = draw()
    assert (again[0], again[1] == first[1]) == (first[0], False)
    monkeypatch.setattr(torch.cuda, "default_generators", generators[:1])
    rng.restore(state)
    assert draw()[0] == first[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("collecting", [True, False])
def test_a_child_forked_within_a_look_collects_as_its_parent_does(collecting, monkeypatch):
    def fork():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        return {0: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}

    monkeypatch.setattr(threads, "_COLLECTION_DEADLOCKS", True)
    monkeypatch.setattr(sys, "_current_frames", fork)
    (gc.enable if collecting else gc.disable)()
    try:
        assert (threads.frame_of(0), gc.isenabled()) == (collecting, collecting)
    finally:
        gc.enable()
