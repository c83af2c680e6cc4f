"""torch.compile could not compile the model.

Either a tool is missing (Triton, a C or C++ compiler, Python's headers), the GPU or the Python
version is not supported, the code does something that Dynamo cannot trace under
`fullgraph=True`, or the compiler has a bug. torchmedic shows the error inside the compiler's
wrapper, and says which of these it is.

An ordinary mistake, such as a shape mismatch, is also raised through the compiler. It gets its
own diagnosis where torchmedic knows it.

`TORCHDYNAMO_DISABLE=1` runs the same script without compiling, and tells the two apart. Avoid
`torch._dynamo.config.suppress_errors = True`: it falls back to eager mode without saying so, for
this and every later failure.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmedic.analysis.error_matches import anchored
from torchmedic.analysis.known_errors import KnownErrors, known_matches
from torchmedic.analysis.message_text import first_group
from torchmedic.model import wording
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, rule

WRAPPER = (
    r"^torch\._(?:dynamo|inductor)\.exc\.|^(?:BackendCompilerFailed|InductorError|TorchRuntimeError)"
    r"|InternalTorchDynamoError|backend='\w{1,40}' raised|^triton\.[\w.]{1,40}Error"
)
TRITON_STUB = r"Command '\['[^']{1,300}', '[^']{1,300}/(?:main|cuda_utils|__triton_launcher)\.c'"
TRAIN_WITHOUT_IT = (
    "To train meanwhile, set `TORCHDYNAMO_DISABLE=1`. Avoid `suppress_errors`: it hides every "
    "later failure too."
)
NOT_THE_MODEL = "The model is not at fault: this is the environment."


@rule(
    "compile-failed",
    anchors=(
        *("working triton", "BackendCompilerFailed", "InductorError", "torch._dynamo.exc."),
        *("-lcuda", "No working C++ compiler"),
    ),
    refines=("other-exception",),
    takes_known_errors=True,
    last_resort=True,  # the compiler also relays errors that other rules know better
)
def diagnose(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    wrapped = error_matches(evidence, *anchored(("torch._", "Error", "backend"), WRAPPER))
    # A missing header or library also stops other builds; it counts if torch.compile was running.
    compiling = wrapped or any(each.passes("triton/", "_inductor/") for each in evidence.failures())
    missing_tools = [
        match.claim(*(fact for each in wrapped for fact in each.cites))
        for match in known_matches(evidence, known)
        if compiling or not re.search(r"Python\.h|-lcuda", match.error.match[0])
    ]
    yield from missing_tools or map(_failed, wrapped)


def _failed(error: ErrorMatch) -> Claim:
    last = error.last or error.fact
    inner = _inner_error(last.text if re.search(WRAPPER, last.text) else error.fact.text)
    if re.search(r"exc\.(?:Unsupported|UserError)|GuardOnDataDependent", error.text):
        title = f"torch.compile cannot trace this code: {inner}"
        explanation = "With `fullgraph=True` or in an export, a graph break is an error."
        fix = [
            "Move that code out of the compiled function, or write it with tensor operations "
            "(`torch.where`, `torch.cond`).",
            "Or drop `fullgraph=True`, so that this part runs eagerly.",
        ]
    elif "TorchRuntimeError" in error.text:
        title = f"an operation failed while torch.compile traced it: {inner}"
        explanation = "Tracing runs the model on fake tensors, so its own mistakes show here too."
        fix = [
            "Run once with `TORCHDYNAMO_DISABLE=1`: if it fails too, that error is the real one."
        ]
    elif re.search(TRITON_STUB, error.text):
        title = "the C compiler failed on the small launcher that Triton builds"
        explanation = f"{NOT_THE_MODEL} The compiler's own message is printed above the traceback."
        fix = [
            "Read that message. Usually Python's headers (`python3-dev`) or libcuda.so are "
            "missing, or the compiler is too old.",
            TRAIN_WITHOUT_IT,
        ]
    else:
        title = f"torch.compile failed: {inner}"
        explanation = "The error was raised inside the compiler, not by the running model."
        fix = [
            "Run once with `TORCHDYNAMO_DISABLE=1`. If that works, upgrade torch, or exclude the "
            "failing part with `torch.compiler.disable`.",
            "Avoid `suppress_errors`: it hides every later failure too.",
        ]
    own_line = first_group(
        r'from user code:\s{1,20}File "([^"\n]{1,300}", line \d{1,9})', error.text
    )
    traced = own_line.replace('", line ', ":")
    return error.claim(
        title=title,
        explanation=[explanation, f"It was tracing {traced}." if traced else ""],
        fix=fix,
        at=error.last.own_frame if error.last else None,
        quotes=(),
    )


def _inner_error(text: str) -> str:
    message = text.partition(": ")[2] or text
    inner = first_group(r"(?s)got (\w{1,60}Error\(.{1,300})|raised:\s{0,20}(.{1,300})", message)
    return wording.shortened(inner or message, 90)
