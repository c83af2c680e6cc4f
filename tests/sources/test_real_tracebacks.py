"""Tracebacks as Python, torch and rich really print them."""

import sys

import pytest

from texts import only_error, output_of, own_places, read
from torchmedic.model.facts import Exit, Stack
from torchmedic.probe.schema.base import Layer
from torchmedic.probe.schema.errors import Raised


def test_chain_keeps_its_order_and_its_kinds_of_link():
    raised = only_error(
        output_of("""
        class Stop(BaseException): ...
        try:
            try:
                {}["size"]
            except KeyError as error:
                raise ValueError("no size:\\n  see the config") from error
        except ValueError:
            raise Stop("giving up")
        """)
    )
    assert [(link.text, link.explicit_cause) for link in raised.chain()] == [
        ("Stop: giving up", False),
        ("ValueError: no size:\nsee the config", True),
        ("KeyError: 'size'", False),
    ]
    assert [link.own_frame.line for link in raised.chain()] == [8, 6, 4]
    assert raised.fatal


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 prints no carets")
def test_carets_become_the_span():
    frame = only_error(output_of("total = 1 + len(5) + 2")).own_frame
    assert frame.code[slice(*frame.span)] == "len(5)"


@pytest.mark.warm
def test_a_workers_error_is_one_fact_with_both_stacks():
    raised = only_error(
        output_of("""
        import torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                try:
                    return {}[index]
                except KeyError:
                    raise OSError("no such row")
        if __name__ == "__main__":
            list(torch.utils.data.DataLoader(Rows(), num_workers=1))
        """)
    )
    assert (raised.text, raised.via, raised.via_id) == ("OSError: no such row", "worker", 0)
    assert [line for _, line in own_places(raised)] == [10, 8]
    assert raised.cause.text == "KeyError: 0"


def test_spawn_gives_the_childs_error_its_rank():
    raised = only_error(
        output_of("""
        import torch.multiprocessing as mp
        def work(rank):
            assert rank != 1, "bad shard"
        if __name__ == "__main__":
            mp.start_processes(work, nprocs=2, start_method="fork")
        """)
    )
    assert (raised.text, raised.origin.rank) == ("AssertionError: bad shard", 1)
    assert raised.own_frame.line == 3


@pytest.mark.warm
def test_torchrun_names_the_failed_rank_and_those_it_stopped():
    script = """
    import os, time
    if os.environ["RANK"] == "1":
        raise ValueError("bad shard")
    time.sleep(200)
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    evidence = read(output_of(script, *launcher, *local))
    assert (evidence.of(Raised)[0].name, evidence.of(Raised)[0].origin.rank) == ("ValueError", 1)
    exits = {ended.origin.rank: ended for ended in evidence.of(Exit)}
    assert (exits[1].status, exits[1].first, exits[1].requested) == (1, True, False)
    assert all(ended.requested for rank, ended in exits.items() if rank != 1)


def test_a_pools_error_keeps_the_childs_line():
    raised = only_error(
        output_of("""
        import multiprocessing
        def work(item):
            return 1 / item
        if __name__ == "__main__":
            multiprocessing.Pool(1).map(work, [0])
        """)
    )
    assert [link.own_frame.line for link in raised.chain()] == [5, 3]


@pytest.mark.parametrize("width", [44, 61, 100])
@pytest.mark.parametrize("show_locals", [False, True])
def test_rich_box_at_any_width(width, show_locals, tmp_path):
    raised = only_error(
        output_of(f"""
        import rich.traceback
        rich.traceback.install(width={width}, show_locals={show_locals})
        def fit(rate):
            raise ValueError("a long message " * 9 + "ends here")
        fit(0.1)
        """)
    )
    assert raised.text == "ValueError: " + "a long message " * 9 + "ends here"
    assert own_places(raised) == [(str(tmp_path / "job.py"), 5), (str(tmp_path / "job.py"), 4)]


@pytest.mark.parametrize(
    ("script", "fatal"),
    [
        ("class A:\n  def __del__(self): 1 / 0\nA()", False),
        ("import atexit\natexit.register(lambda: 1 / 0)", False),
        ("import logging\nlogging.error('%d', 'text')", False),
        (
            "import logging\ndef save():\n  try: 1 / 0\n"
            "  except Exception: logging.exception('upload failed, retrying')\nsave()",
            False,
        ),
        (
            "import traceback\ndef save():\n  try: 1 / 0\n  except Exception: traceback.print_exc()"
            "\nsave()\nfor step in range(9): print('step', step, 'loss 0.5')",
            False,
        ),
        (
            "import traceback\ndef main():\n  try: 1 / 0\n  except Exception: traceback.print_exc()"
            "\nmain()\nprint('Training took 3 s')",
            True,
        ),
        # Buffered output is flushed after the traceback, and looks like progress.
        ("import atexit\nfor n in range(9): atexit.register(print, 'step', n)\n1 / 0", True),
        ("print('WARNING: skipping a batch')\n1 / 0", True),
    ],
)
def test_whether_the_job_went_on(script, fatal):
    assert only_error(output_of(script)).fatal is fatal


def test_faulthandler_gives_the_crashed_thread_outermost_first():
    script = """
    import ctypes, faulthandler, resource, threading, time
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
    def load():
        ctypes.string_at(0)
    load()
    """
    (stack,) = read(output_of(script)).of(Stack)
    assert stack.reason == "Segmentation fault"
    assert [line for _, line in own_places(stack)] == [7, 6]


@pytest.mark.parametrize("indented", [True, False])
def test_printed_model_has_the_paths_of_named_modules(indented):
    from torch import nn

    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2), nn.ModuleDict({"out": nn.Linear(8, 3)}))
    lines = str(model).splitlines()
    layers = read("\n".join(lines if indented else map(str.strip, lines))).of(Layer)
    expected = [(path, type(module).__name__) for path, module in model.named_modules()]
    assert [(layer.path, layer.kind) for layer in layers] == expected
    assert layers[-1].arguments == "in_features=8, out_features=3, bias=True"


@pytest.mark.warm
def test_a_compiled_functions_error_is_at_the_users_line_within_it():
    script = """
    import torch
    @torch.compile(backend="eager")
    def product(a, b):
        return a @ b
    product(torch.ones(2, 3), torch.ones(4, 5))
    """
    (raised,) = (each for each in read(output_of(script)).of(Raised) if each.fatal)
    assert [line for _, line in own_places(raised)] == [5, 4]
