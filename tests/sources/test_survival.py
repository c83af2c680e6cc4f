"""Whether an error ended the job, where the text around it misleads."""

import pytest

from texts import CRASH, STEPS, only_error, read
from torchmedic.model.facts import Line
from torchmedic.probe.schema.errors import Raised

CAUGHT = CRASH.replace("<module>", "main")  # also a paste without its outermost frame


@pytest.mark.parametrize(
    ("above", "fatal"),
    [
        ("NaN loss, skipping this batch", True),
        ("Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512.0", True),
        ("ERROR: invalid loss, batch 7 skipped", True),
        ("No GPU found, falling back to cpu.", True),
        ("ZeroDivisionError in batch 7, skipping this batch", False),
        ("Skipping this batch because of:", False),
        ("could not read a.png, skipping it", False),
    ],
)
def test_the_line_above_excuses_only_an_error_that_it_is_about(above, fatal):
    assert only_error(f"{above}\n{CAUGHT}").fatal is fatal


@pytest.mark.parametrize(
    ("after", "fatal"),
    [
        (STEPS, True),
        ("".join(f"step {step} loss 0.5\n" for step in range(900)), False),
        (STEPS.replace("epoch", "2025-01-02 03:04:05 INFO epoch"), False),
        ("".join(f" {n}0%|#   | {n}/10 [00:0{n}<00:09, 1.0it/s]\n" for n in range(1, 6)), False),
        (STEPS + "Training complete\n", False),
    ],
    ids=["a buffer's worth", "more than that", "a logger's", "a bar's", "to the end"],
)
def test_steps_after_an_error_that_left_the_loop_may_be_buffered(after, fatal):
    assert only_error(CAUGHT + after).fatal is fatal


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("loading\nMemoryError\n", "MemoryError"),
        ("RuntimeError:\nthe sizes differ\n", "RuntimeError: the sizes differ"),
        ("RuntimeError: \n    the sizes differ\n", "RuntimeError: the sizes differ"),
    ],
)
def test_an_error_without_frames_needs_no_message_on_its_line(text, error):
    raised = only_error(text)
    assert (raised.text, raised.fatal) == (error, True)


@pytest.mark.parametrize(
    "text",
    ["MeanSquaredError:\n0.31\n", "RuntimeError:\n", "Raises:\n  ValueError:\n    if empty\n"],
)
def test_a_type_alone_is_no_error(text):
    assert read(text).of(Raised) == []


@pytest.mark.parametrize(("ending", "steps_follow"), [("", True), ("no luck\n", False)])
def test_only_steps_after_a_lines_last_appearance_count_as_following_it(ending, steps_follow):
    (line,) = read(f"no luck\n{STEPS}{ending}", anchors=("no luck",)).of(Line)
    assert line.steps_follow is steps_follow
