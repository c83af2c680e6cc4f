"""Installed packages or libraries do not fit each other.

torchvision, flash-attn and other extensions are compiled against one version of torch and of
CUDA. torch's wheels bring their own cuDNN, cuBLAS and NCCL, and a system copy on
`LD_LIBRARY_PATH` can be loaded in their place. Code can also ask for a name that the installed
version of a package does not have, or for CUDA from a build without it.

Some of these fail far from their cause: cuDNN prints an `undefined symbol` line, and the job then
fails with "unable to find an engine". torchmedic ties the two together. Libraries that fail to
load without consequence, such as TensorFlow's or NCCL's optional plugins, are not reported.

`pip check` and `python -m torch.utils.collect_env` show what is installed. Install torch and its
companions with one command, and rebuild extensions after every change of torch.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis.cuda.late_errors import LATE_ERROR
from torchmedic.analysis.error_matches import anchored, raised_matches
from torchmedic.analysis.known_errors import KnownErrors, known_exceptions, known_lines, tagged
from torchmedic.rules import Claim, Effect, ErrorMatch, Evidence, rule

NO_SUCH_NAME = (
    r"cannot import name '(?P<name>\w{1,100})' from '(?P<module>[\w.]{1,200})'",
    r"No module named '(?P<module>(?:\w{1,60}\.){0,9}\w{1,60})\.(?P<name>\w{1,100})'(?!;)",
    r"(?<!initialized )module '(?P<module>[\w.]{1,200})' has no attribute '(?P<name>\w{1,100})'",
)
# Packages whose names move between versions; a name missing elsewhere is more often a typo.
FAST_MOVING = (
    *("torch", "torchvision", "torchaudio", "torchtext", "torchao", "torchmetrics", "triton"),
    *("transformers", "accelerate", "peft", "trl", "diffusers", "datasets", "huggingface_hub"),
    *("deepspeed", "lightning", "pytorch_lightning", "timm", "numpy", "flash_attn"),
)
ANCHORS = ("cannot import name", "No module named", "has no attribute")


@rule(
    "library-mismatch",
    anchors=(
        *("load library libcudnn", "load library cudnn", "locate cudnn", "any of {libcudnn"),
        *("undefined symbol", "operator torchvision::"),
    ),
    refines=("masked-cuda-error", "sample-load-error", "compile-failed"),
    leads_to=(Effect.BREAKS_CUDA,),
    takes_known_errors=True,
)
def diagnose(evidence: Evidence, known: KnownErrors) -> Iterator[Claim]:
    for match in known_lines(evidence, tagged(known, "cudnn-part"))[:1]:
        yield match.claim(*(raised for raised, _ in evidence.errors(LATE_ERROR)))
    exceptions = known_exceptions(evidence, tagged(known, ""))
    yield from (match.claim() for match in exceptions or known_lines(evidence, tagged(known, "")))
    if not exceptions:
        for error in raised_matches(evidence, *anchored(ANCHORS, *NO_SUCH_NAME)):
            if _is_from_another_version(error):
                yield _no_such_name(evidence, error)


def _is_from_another_version(error: ErrorMatch) -> bool:
    last = error.links[0]
    if error.fact is not last and not last.explicit_cause:
        return False  # a fallback import, after which something else went wrong
    if "Did you mean" in error.fact.text or error.match["module"].split(".")[0] not in FAST_MOVING:
        return False
    frames = [frame for link in error.links if link is error.fact for frame in link.frames]
    callers = [frame for frame in frames if frame.function != "__getattr__"]
    # In the user's own line, a missing attribute is as likely a typo.
    return "no attribute" not in error.match[0] or bool(callers and not callers[-1].own)


def _no_such_name(evidence: Evidence, error: ErrorMatch) -> Claim:
    module, name = error.match["module"], error.match["name"]
    package = module.split(".")[0]
    version = evidence.setting(package)
    return error.claim(
        title=f"the installed {package}{f' {version}' if version else ''} has no `{module}.{name}`",
        explanation=[f"Unless it is misspelt, the code was written for another {package} version."],
        fix=f"Compare `pip show {package}` with what the code that asks for it requires, and "
        "change one of the two. `pip check` lists known conflicts.",
        confidence="likely",
    )
