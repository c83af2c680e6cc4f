"""One session in a real Jupyter kernel, cell by cell."""

import json
import os
import shutil
from pathlib import Path

import pytest

import kernels

pytestmark = pytest.mark.xdist_group("kernel")

MODEL = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    def make():
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def data(label=0, value=0.0, **options):
        x, y = torch.randn(40, 4), torch.arange(40) % 3
        x[21, 0], y[21] = value, label
        return DataLoader(TensorDataset(x, y), batch_size=4, **options)

    def train(model, optimizer, loader):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
"""
WRONG_SHAPE = "x = torch.ones(2, 5)\nmodel(x)"
NAN = "train(*make(), data(value=float('nan')))\nprint('the rest of the cell')"
CELLS = {
    "load": "%load_ext torchmedic",
    "definitions": MODEL,
    "build": "model, optimizer = make()\nbad = data(label=3)",
    "healthy": "train(model, optimizer, data())",
    "label": "train(model, optimizer, bad)",
    "after": "1 + 1",
    "healthy again": "train(model, optimizer, data())",
    "label again": "train(model, optimizer, bad)",
    "shape": WRONG_SHAPE,
    "typo": "modle",
    "syntax": "def (",
    "interrupt": "train(model, optimizer, data())\nraise KeyboardInterrupt",
    "timed": f"%%time\n{WRONG_SHAPE}",
    "captured": f"%%capture\n{WRONG_SHAPE}",
    "evaluate": """
        net = nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
        tuner = torch.optim.SGD(net.parameters(), lr=0.1)
        net.eval()
        with torch.no_grad():
            scores = [net(x) for x, _ in data()]
    """,
    "train on": "train(net, tuner, data())",
    "nan": NAN,
    "nan again": NAN,
    "warning": "nn.functional.mse_loss(torch.ones(8, 1), torch.ones(8));",
    "workers": """
        ragged = [torch.ones(2 if n == 9 else 3) for n in range(32)]
        list(DataLoader(ragged, 4, num_workers=1))
    """,
    "inner": """
        import torchmedic
        with torchmedic.watch() as run:
            train(model, optimizer, bad)
    """,
    "display": "run.diagnosis",
    "folders": "import os; print(len(os.listdir('.torchmedic')))",
    "removed": "import shutil; shutil.rmtree('.torchmedic')",
    "after removal": "train(model, optimizer, bad)",
    "colab": """
        get_ipython().compile.get_code_name = lambda raw, code, n: f"<ipython-input-{n}-0af3c2>"
    """,
    "colab shape": WRONG_SHAPE,
    "newer colab": """
        get_ipython().compile.get_code_name = lambda raw, code, n: f"/tmp/ipython-input-77{n}.py"
        get_ipython().compile.format_code_name = lambda name: None
    """,
    "newer colab shape": WRONG_SHAPE,
    "reload": "%reload_ext torchmedic",
    "reloaded": WRONG_SHAPE,
    "unload": "%unload_ext torchmedic",
    "unwatched": WRONG_SHAPE,
    "before": "import json, process_state as state; state.follow_atexit(); before = state.take()",
    "load again": "%load_ext torchmedic",
    "watched": "train(model, optimizer, bad)",
    "unload again": "%unload_ext torchmedic",
    "changes": "print(json.dumps(state.changes(before)))",
    "events": "print('torchmedic' in repr(get_ipython().events.callbacks))",
    "alone": "with torchmedic.watch():\n    model(torch.ones(2, 5))",
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    shutil.copy(Path(__file__).with_name("process_state.py"), folder)
    variables = {**os.environ, "TORCHMEDIC_STRICT": "1", "OMP_NUM_THREADS": "1"}
    with kernels.kernel(folder, variables) as run:
        return {name: run(source) for name, source in CELLS.items()}


def test_healthy_cells_are_silent(cells):
    for name in ("load", "definitions", "build", "healthy", "healthy again", "reload", "unload"):
        assert cells[name].kinds == [], name
    assert cells["after"].shown == "2"


@pytest.mark.parametrize("name", ["label", "label again", "inner", "after removal", "watched"])
def test_a_fault_is_shown_once_below_its_traceback(cells, name):
    cell = cells[name]
    assert cell.kinds == ["error", "display_data"]
    assert cell.error == "IndexError: Target 3 is out of bounds."
    assert cell.codes == ["label-out-of-range"]
    assert "step 5, sample 21" in cell.shown
    for form in (cell.shown, cell.html):
        assert f"{cells['definitions'].name}, line 18" in form
        assert "ipykernel_" not in form


def test_a_layer_keeps_the_line_that_built_it_in_an_earlier_cell(cells):
    assert f"{cells['definitions'].name}, line 7" in cells["label again"].shown


@pytest.mark.parametrize("name", ["shape", "colab shape", "newer colab shape", "reloaded", "alone"])
def test_the_cell_and_its_line_are_named(cells, name):
    assert cells[name].kinds == ["error", "display_data"]
    assert cells[name].codes == ["shape-mismatch"]
    assert f"--> {cells[name].name}, line 2 " in cells[name].shown


def test_a_timed_cell_has_its_own_line_numbers(cells):
    assert f"--> {cells['timed'].name}, line 3 " in cells["timed"].shown
    assert "3 | model(x)" in cells["timed"].shown


@pytest.mark.parametrize("name", ["typo", "syntax", "interrupt", "unwatched"])
def test_only_the_traceback_is_shown(cells, name):
    assert cells[name].kinds == ["error"]


@pytest.mark.parametrize("name", ["nan", "nan again"])
def test_a_nan_is_shown_at_once_and_not_again(cells, name):
    cell = cells[name]
    assert (cell.kinds, cell.codes) == (["display_data", "stream"], ["non-finite"])
    assert "step 5, sample 21" in cell.shown
    assert "torchmedic replay" not in cell.shown


def test_a_captured_cell_is_diagnosed(cells):
    assert cells["captured"].codes == ["shape-mismatch"]


def test_a_mistake_that_spans_two_cells_is_found(cells):
    assert (cells["evaluate"].kinds, cells["train on"].codes) == ([], ["eval-mode-while-training"])
    assert f"{cells['evaluate'].name}, line 3" in cells["train on"].shown


def test_a_python_warning_is_evidence(cells):
    assert cells["warning"].codes == ["loss-broadcast"]


def test_a_forked_worker_names_its_sample(cells):
    assert cells["workers"].codes == ["collate-mismatch"]
    assert "sample 9" in cells["workers"].shown


def test_a_diagnosis_displays_itself(cells):
    assert cells["display"].codes == ["label-out-of-range"]
    assert "label 3 reached" in cells["display"].html


def test_only_a_cell_with_a_fault_leaves_a_folder(cells):
    earlier = list(cells.values())[: list(cells).index("display")]
    ignore_file_and_next_run = 2
    faults = sum(bool(cell.codes) for cell in earlier)
    assert int(cells["folders"].printed) == faults + ignore_file_and_next_run


def test_unloading_leaves_nothing_behind(cells):
    assert json.loads(cells["changes"].printed) == {}
    assert cells["events"].printed == "False\n"
