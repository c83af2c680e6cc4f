import io
import itertools

from hypothesis import given
from hypothesis import strategies as st

from torchmedic.model.series import Series
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.text import read_log, series

LAYOUTS = [
    "step {step} loss {loss}",
    "Iter: {step}, Train Loss: {loss}, lr: 0.001",
    "{{'loss': {loss}, 'learning_rate': 1e-05, 'global_step': {step}}}",
    '{{"step": {step}, "train/loss": {loss}}}',
    "Epoch [2][{step}/9000]  lr: 1.0e-02, loss_cls: {loss}",
    " iteration {step:8}/  900000 | lm loss: {loss} | number of nan iterations:   0 |",
    "Epoch 1:  40%|####      | {step}/9000 [00:10<00:15,  4.00it/s, loss={loss}, v_num=0]",
    "batch {step} loss tensor({loss}, device='cuda:0', grad_fn=<MeanBackward0>)",
]
layouts = st.sampled_from(LAYOUTS)
prefixes = st.sampled_from(["", "[rank1]: ", "2031-04-12 09:10:11,120 - train - INFO - ", "3: "])
finite = st.lists(st.floats(0.001, 99).map("{:.3f}".format), min_size=1, max_size=12)
broken = st.lists(st.sampled_from(["nan", "NaN", "inf", "-nan"]), min_size=1, max_size=12)


def series_in(lines):
    stream = io.BytesIO("\n".join(lines).encode())
    return read_log(stream, "job.log", ReadOptions()).of(Series)


def logged(layout, losses, prefix=""):
    return [prefix + layout.format(step=10 * n, loss=loss) for n, loss in enumerate(losses, 1)]


@given(layouts, prefixes, finite, broken)
def test_the_step_where_a_loss_turned_is_found(layout, prefix, finite, broken):
    [found] = series_in(logged(layout, finite + broken, prefix))
    assert found.onset.step == 10 * (len(finite) + 1)
    assert [reading.value for reading in found.earlier] == finite[-series.EARLIER_READINGS :]
    assert (found.streak, found.recovered) == (len(broken), False)


@given(layouts, finite, broken, finite)
def test_a_loss_that_comes_back_has_recovered(layout, finite, broken, after):
    [found] = series_in(logged(layout, finite + broken + after))
    assert (found.count, found.recovered) == (len(broken), True)


@given(layouts, prefixes, finite)
def test_a_finite_loss_is_no_fact(layout, prefix, finite):
    assert series_in(logged(layout, finite, prefix)) == []


def test_ranks_that_repeat_a_step_count_once():
    lines = logged(LAYOUTS[0], ["0.5", "nan", "nan"])
    [found] = series_in(f"[rank{rank}]: {line}" for line in lines for rank in range(4))
    assert found.streak == 2


def test_a_recovery_is_seen_after_a_long_streak():
    [found] = series_in(logged(LAYOUTS[0], ["0.5", *["nan"] * 5 * series.LONG_STREAK, "0.4"]))
    assert found.recovered


def test_only_so_many_series_are_kept():
    names = map("".join, itertools.product("qwrz", repeat=4))
    assert len(series_in(f"loss_{name}: nan" for name in names)) == series.MAX_SERIES
