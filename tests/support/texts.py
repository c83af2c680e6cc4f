"""Small logs, and the ways in which tests read them."""

import io
import subprocess
import sys
import textwrap
from pathlib import Path

from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.text import read_log

CRASH = """\
Traceback (most recent call last):
  File "/srv/job/train.py", line 31, in <module>
    fit(model)
  File "/srv/job/train.py", line 22, in fit
    loss = criterion(model(x), y)
           ^^^^^^^^^^^^^^^^^^^^^^
  File "/opt/env/lib/python3.11/site-packages/torch/nn/functional.py", line 3059, in cross_entropy
    return torch._C._nn.cross_entropy_loss(input, target)
ZeroDivisionError: division by zero
"""
PLACES = [("/srv/job/train.py", 31), ("/srv/job/train.py", 22)]
STEPS = "".join(f"epoch 0 step {step} loss {1 / step:.3f}\n" for step in range(1, 8))


def read(text, anchors=(), own_packages=()):
    data = text if isinstance(text, bytes) else text.encode()
    return read_log(io.BytesIO(data), "job.log", ReadOptions(anchors, own_packages))


def only_error(text):
    (raised,) = read(text).of(Raised)
    return raised


def own_places(raised):
    return [(frame.file, frame.line) for frame in raised.frames if frame.own]


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def output_of(script, *launcher):
    """What a real Python prints for the script, both streams in their order."""
    Path("job.py").write_text(textwrap.dedent(script).lstrip("\n"))
    command = [sys.executable, "-u", *launcher, "job.py"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300)
    return done.stdout.decode()
