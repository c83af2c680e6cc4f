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

from torchmedic.analysis.claims import Claim, Effect, claim
from torchmedic.analysis.cuda.late_errors import ECHO
from torchmedic.analysis.error_matches import (
    ErrorMatch,
    Known,
    line_matches,
    raised_matches,
    recognised,
    told,
)
from torchmedic.model.evidence import Evidence
from torchmedic.rules.rule import rule

INSTALLATION = "This is not your code, but the installation."
TOGETHER = "Reinstall torch and its companions with one command, from one index."
OWN_COPIES = (
    "Run once with `LD_LIBRARY_PATH` unset, so that torch loads its own copies. If that fails "
    "too, reinstall torch in a fresh environment."
)
LIBRARY = r"(?P<library>[\w+.-]{1,100}\.so[\d.]{0,12})"
CUDA_LIBRARY = r"(?P<library>lib(?:cu|nv|nccl|torch|c10|mkl|roc|hip)[\w+.-]{0,60}\.so[\d.]{0,12})"
SYMBOL = r": (?:undefined symbol|symbol \S{1,300},? version)"
# cuDNN loads its parts on first use, prints this, and lets a later call fail.
CUDNN_PART = Known(
    r"(?:Could not (?:load|locate)(?: library)? |Unable to load any of \{|/)"
    r"(?P<library>(?:lib)?cudnn\w{0,40}\.(?:so[\d.]{0,11}\d|dll))"
    r"(?:\. (?:Error|Please)|,|: undefined symbol)",
    "{library} could not be loaded: cuDNN is incomplete, or two copies of it are mixed",
    (f"{INSTALLATION} A system cuDNN can shadow the one that torch brings.",),
    (OWN_COPIES,),
    "likely",
)
STATED = (
    Known(
        r"cuDNN version incompatibility: PyTorch was compiled +against (?P<built>\([\d, ]{5,20}\)) "
        r"but found runtime version (?P<loaded>\([\d, ]{5,20}\))",
        "torch was built for cuDNN {built}, but loaded {loaded}",
        (INSTALLATION,),
        (OWN_COPIES,),
    ),
    Known(
        r"cuDNN version mismatch: |CUDNN_STATUS_(?:SUBLIBRARY_)?VERSION_MISMATCH"
        r"|CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED",
        "the cuDNN that was loaded is incomplete, or not the one that torch was built for",
        (INSTALLATION,),
        (OWN_COPIES,),
    ),
    Known(
        r"partially initialized module '(?P<package>torchvision)' (?:from .{1,300} )?has no "
        r"attribute 'extension'",
        "{package} failed to load, usually because it was built for another torch",
        (f"{INSTALLATION} The circular import is only what a failed first import left behind.",),
        (TOGETHER,),
        "likely",
    ),
    Known(
        r"operator (?P<package>torch\w{1,20})::\w{1,60} does not exist",
        "{package} lacks an operator: it was probably built for another version of torch",
        (INSTALLATION,),
        (TOGETHER,),
        "likely",
    ),
    Known(
        r"Couldn't load custom C\+\+ ops"
        r"|Could not run 'torchvision::\w{1,60}' with arguments from the 'CUDA",
        "torchvision's compiled operators do not fit this torch",
        (f"{INSTALLATION} It is another version, or a build without CUDA.",),
        (TOGETHER,),
    ),
    Known(
        r"PyTorch and (?P<package>\w{1,30}) were compiled with different CUDA (?:major )?versions"
        r"\. PyTorch has CUDA [Vv]ersion[= ](?P<ours>\d+\.\d+) \w+ \w+ has CUDA [Vv]ersion[= ]"
        r"(?P<theirs>\d+\.\d+)",
        "torch was built for CUDA {ours}, and {package} for CUDA {theirs}",
        (INSTALLATION,),
        (TOGETHER,),
    ),
    Known(
        r"(?:detected CUDA version \(|Installed CUDA version )(?P<toolkit>\d+\.\d+)\)? "
        r"(?:mismatches|does not match) the version [a-z\s]{10,40}"
        r"(?:PyTorch \()?(?P<ours>\d+\.\d+)",
        "an extension is being built with CUDA {toolkit}, but torch was built with {ours}",
        (INSTALLATION,),
        ("Point `CUDA_HOME` at a CUDA {ours} toolkit, or install a torch built for {toolkit}.",),
    ),
    Known(
        r"OMP: Error #15: Initializing (?P<library>[\w.]{1,40}),",
        "two copies of the OpenMP runtime ({library}) were loaded",
        (f"{INSTALLATION} Mixing conda's and pip's packages does this.",),
        (
            "Install torch and NumPy from one source. `KMP_DUPLICATE_LIB_OK=TRUE` only hides it, "
            "and can give wrong results.",
        ),
    ),
    Known(
        r"MKL FATAL ERROR: Cannot load",
        "Intel's MKL does not fit the libraries that were loaded with it",
        (f"{INSTALLATION} Mixing conda's and pip's packages does this.",),
        ("Install torch and NumPy from one source, in a fresh environment.",),
        "likely",
    ),
    Known(
        rf"symbol lookup error: \S{{0,300}}?{LIBRARY}{SYMBOL}",
        "{library} needs a symbol that the libraries loaded with it do not have",
        (INSTALLATION,),
        (OWN_COPIES,),
    ),
    Known(
        r"Torch not compiled with (?P<api>CUDA|XPU) enabled",
        "the job asks for {api}, and this torch was built without it",
        ("The CPU-only wheel is the default on Windows, and Macs have no {api} at all.",),
        (
            "Install a {api} build of torch; `torch.__version__` then no longer ends in `+cpu`.",
            "Without such a GPU, choose the device at run time instead of naming it in the code.",
        ),
    ),
)
# Optional imports print these and go on, so only an exception counts.
RAISED = (
    Known(
        rf"{CUDA_LIBRARY}{SYMBOL}",
        "{library} needs a symbol that the libraries loaded with it do not have",
        (f"{INSTALLATION} Libraries of two versions are mixed.",),
        (OWN_COPIES,),
    ),
    Known(
        rf"(?<![\w+.-]){LIBRARY}{SYMBOL}",
        "the extension {library} was built against other libraries than those installed",
        (f"{INSTALLATION} An extension works with one version of torch and CUDA.",),
        (
            "Rebuild its package for this torch: `pip install --force-reinstall --no-deps "
            "--no-build-isolation --no-cache-dir PACKAGE`.",
        ),
        "likely",
    ),
    Known(
        rf"{CUDA_LIBRARY}: cannot open shared object file",
        "{library} is needed, and is not installed or not on the library path",
        (f"{INSTALLATION} Usually a package was built for another CUDA or torch version.",),
        (f"Install the build of that package that matches `torch.version.cuda`. {TOGETHER}",),
    ),
    Known(
        r"version [`'](?P<version>(?:GLIBCXX|GLIBC|CXXABI)_[\d.]{1,12})' not found",
        "a package needs {version}, and this system's libraries are older",
        (INSTALLATION,),
        ("Build the package on this machine, install an older wheel, or use a newer container.",),
    ),
    Known(
        r"\[WinError (?:126|127|182|193|1114)\].{0,400}?(?P<library>[\w.-]{1,60}\.dll)"
        r"|DLL load failed(?!.{0,80}paging file)",
        "Windows could not load a DLL that a package needs",
        (f"{INSTALLATION} One of its own dependencies is missing, or of another version.",),
        (f"Install the current Visual C++ Redistributable. {TOGETHER}",),
    ),
    Known(
        r"(?P<wanted>[\w-]{1,40}[<>=!][\w.,<>=!]{1,60}) is required for a normal functioning of "
        r"this module, but found (?P<has>[\w-]{1,40}==[\w.+]{0,40}\w)",
        "a package needs {wanted}, and {has} is installed",
        (INSTALLATION,),
        ('Install "{wanted}", or upgrade the package that asks for it.',),
    ),
    Known(
        r"==[\w.+]{1,40} is used but incompatible"
        r"|now require users to upgrade torch"
        r"|requires `?(?:accelerate|bitsandbytes|peft)>=|compiled with a version of Cuda that does"
        r"|Descriptors cannot (?:not )?be created directly",
        "a package refuses to work with the versions installed beside it",
        (INSTALLATION,),
        ("Install the versions that its message asks for; `pip check` lists other conflicts.",),
    ),
    Known(
        r"CUDA Setup failed despite GPU being available",
        "bitsandbytes could not load its CUDA library",
        ("Usually it has none for this CUDA version, or CUDA's runtime is not on the path.",),
        ("Upgrade bitsandbytes; `python -m bitsandbytes` shows what it looked for.",),
        "likely",
    ),
    Known(
        r"[Nn]ot compiled with (?:GPU|CUDA) support|implementation for device cuda:\d+ not found",
        "an extension was built without CUDA, and was given GPU tensors",
        (f"{INSTALLATION} No CUDA toolkit or GPU was in sight when it was built.",),
        ("Rebuild it with `CUDA_HOME` set, and with `FORCE_CUDA=1` where no GPU is visible.",),
    ),
    Known(
        r"`np\.\w{1,30}` was (?:a deprecated alias|removed in the NumPy)"
        r"|module 'numpy' has no attribute '(?:float|int|bool|object|str|long)'",
        "the code uses a name that this version of NumPy has removed",
        ("It was written for an older NumPy.",),
        ("Use the built-in or sized type (`float`, `np.float64`), or upgrade the package.",),
    ),
    Known(
        r"Numpy is not available|numpy\.dtype size changed|_ARRAY_API not found"
        r"|numpy\._?core\.multiarray failed to import|compiled using NumPy 1\.x cannot",
        "a package was built for another version of NumPy than the one installed",
        (f"{INSTALLATION} torch before 2.3 does not work with NumPy 2.",),
        ('Upgrade the package in the traceback, or install "numpy<2".',),
        "likely",
    ),
    Known(
        r"module 'torch\._C' has no attribute '_cuda_|doesn't have NCCL built in",
        "the job asks for CUDA or NCCL, and this torch was built without it",
        ("It is a CPU-only build, or one for Windows or macOS, which have no NCCL.",),
        ("Install a CUDA build of torch on Linux, or use the CPU and the `gloo` backend.",),
    ),
    Known(
        r"PyTorch is not linked with support for (?P<device>\w{2,12}) devices",
        "the job asks for the device `{device}`, and this torch was built without it",
        (),
        ("Install a build of torch for that device, or choose the device at run time.",),
    ),
    Known(
        r"has model type `(?P<kind>[\w-]{1,60})` but Transformers does not recognize",
        "the installed transformers does not know the architecture `{kind}`",
        ("It is probably older than the model.",),
        ("Install the `transformers_version` in the model's config.json, or a later one.",),
        "likely",
    ),
    Known(
        r"No operator found for `memory_efficient_attention",
        "xFormers has no attention kernel for this call",
        ("Most often it was built for another torch or CUDA. Else the dtype or GPU is unfit.",),
        ("Read the reasons under the error, and run `python -m xformers.info`.",),
        "likely",
    ),
    Known(
        r"'Upsample' object has no attribute 'recompute_scale_factor'",
        "a model that was pickled whole by an older torch lacks what this one expects",
        (),
        ("Build the model anew and load its `state_dict`, or use the torch that saved it.",),
    ),
    Known(
        r"The MPS backend is supported on [Mm]acOS (?P<version>\d+\.\d+)",
        "this torch needs macOS {version} or later for MPS",
        (INSTALLATION,),
        ("Upgrade macOS, install an older torch, or use the CPU.",),
    ),
    Known(
        r"use_libuv was requested but PyTorch was buil[dt] without",
        "torch.distributed asks for libuv, and this torch was built without it",
        (f"{INSTALLATION} Windows builds lack it.",),
        ("Set `USE_LIBUV=0`, or add `?use_libuv=False` to the `init_method`.",),
    ),
    Known(
        r"CUDA_HOME (?:environment variable is not set|does not exist)",
        "an extension must be compiled, and no CUDA toolkit was found",
        (f"{INSTALLATION} torch's wheels bring no `nvcc`.",),
        ("Install or load the toolkit that matches `torch.version.cuda`, and set `CUDA_HOME`.",),
    ),
    Known(
        r"Error building extension '\w|Error compiling objects for extension"
        r"|Ninja is required to load C\+\+ extensions",
        "a C++ or CUDA extension failed to compile",
        ("Usually the compiler or the toolkit does not fit this torch, or a tool is missing.",),
        ('Read the first "error:" in the output above, and compare `nvcc -V` with torch\'s CUDA.',),
        "possible",
    ),
)
NO_SUCH_NAME = (
    r"cannot import name '(?P<name>\w{1,100})' from '(?P<module>[\w.]{1,200})'",
    r"No module named '(?P<module>(?:\w{1,60}\.){0,9}\w{1,60})\.(?P<name>\w{1,100})'(?!;)",
    r"(?<!initialized )module '(?P<module>[\w.]{1,200})' has no attribute '(?P<name>\w{1,100})'",
)
# Packages whose names move between versions; a name missing elsewhere is more often a slip.
FAST_MOVING = (
    *("torch", "torchvision", "torchaudio", "torchtext", "torchao", "torchmetrics", "triton"),
    *("transformers", "accelerate", "peft", "trl", "diffusers", "datasets", "huggingface_hub"),
    *("deepspeed", "lightning", "pytorch_lightning", "timm", "numpy", "flash_attn"),
)


@rule(
    "library-mismatch",
    anchors=(
        *("load library libcudnn", "load library cudnn", "locate cudnn", "any of {libcudnn"),
        *("undefined symbol", "cuDNN version incompatibility", "OMP: Error #15"),
        *("operator torchvision::", "Torch not compiled with", "MKL FATAL ERROR"),
    ),
    refines=("masked-cuda-error", "sample-load-error", "compile-failed"),
    leads_to=(Effect.BREAKS_CUDA,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    for seen in line_matches(evidence, CUDNN_PART.pattern)[:1]:
        yield told(CUDNN_PART, seen, *(raised for raised, _ in evidence.errors(ECHO)))
    exact = [(k, seen) for k, seen in recognised(evidence, STATED + RAISED) if seen.last]
    for known, seen in exact or recognised(evidence, STATED):
        yield told(known, seen)
    if not exact:
        for seen in raised_matches(evidence, *NO_SUCH_NAME):
            if _is_version_gap(seen):
                yield _no_such_name(evidence, seen)


def _is_version_gap(seen: ErrorMatch) -> bool:
    last = seen.links[0]
    if seen.fact is not last and not last.explicit_cause:
        return False  # a fallback import, after which something else went wrong
    if "Did you mean" in seen.fact.text or seen.match["module"].split(".")[0] not in FAST_MOVING:
        return False
    frames = [frame for link in seen.links if link is seen.fact for frame in link.frames]
    askers = [frame for frame in frames if frame.function != "__getattr__"]
    # In the user's own line, a missing attribute is as likely a typing slip.
    return "no attribute" not in seen.match[0] or bool(askers and not askers[-1].own)


def _no_such_name(evidence: Evidence, seen: ErrorMatch) -> Claim:
    module, name = seen.match["module"], seen.match["name"]
    package = module.split(".")[0]
    version = evidence.setting(package)
    return claim(
        *seen.cites,
        title=f"the installed {package}{f' {version}' if version else ''} has no `{module}.{name}`",
        explanation=[f"Unless it is misspelt, the code was written for another {package} version."],
        fix=[
            f"Compare `pip show {package}` with what the code that asks for it requires, and "
            "change one of the two. `pip check` lists known conflicts."
        ],
        confidence="likely",
        quotes=seen.quotes,
    )
