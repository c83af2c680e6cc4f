"""A real Jupyter kernel, reached through files in a temporary folder."""

import contextlib
import re
import sys
import tempfile
import textwrap
from typing import NamedTuple

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

import jobs


class Cell(NamedTuple):
    name: str  # "Cell In[3]"
    kinds: list[str]  # of its outputs, in order
    shown: str  # the plain text of its displays
    html: str
    printed: str
    error: str  # "Type: message"

    @property
    def codes(self):
        return re.findall(r"^(?:error|warning)\[([\w-]+)\]", self.shown, re.MULTILINE)


@contextlib.contextmanager
def kernel(folder, environment, python=(sys.executable,)):
    """Yields a function that runs one cell."""
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        manager = KernelManager(transport="ipc", ip=f"{sockets}/k")
        command = [*python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        command.append("--HistoryManager.enabled=False")  # its thread comes and goes with each fork
        manager._kernel_spec = KernelSpec(argv=command, language="python")
        manager.start_kernel(cwd=folder, env={**environment, "IPYTHONDIR": sockets})
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(timeout=jobs.SECONDS)
            yield lambda source: _run(client, source)
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def _run(client, source):
    messages = []
    reply = client.execute_interactive(
        textwrap.dedent(source).strip(),
        timeout=jobs.SECONDS,
        output_hook=messages.append,
        stop_on_error=False,
    )["content"]
    wanted = ("stream", "display_data", "execute_result", "error")
    outputs = [(each["msg_type"], each["content"]) for each in messages]
    outputs = [(kind, content) for kind, content in outputs if kind in wanted]
    data = [content["data"] for _, content in outputs if "data" in content]
    errors = [content for kind, content in outputs if kind == "error"]
    return Cell(
        name=f"Cell In[{reply['execution_count']}]",
        kinds=[kind for kind, _ in outputs],
        shown="\n".join(forms["text/plain"] for forms in data),
        html="".join(forms.get("text/html", "") for forms in data),
        printed="".join(content.get("text", "") for _, content in outputs),
        error="".join(f"{error['ename']}: {error['evalue']}" for error in errors),
    )
