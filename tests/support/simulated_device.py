"""An asynchronous accelerator, simulated on the CPU, for jobs under test.

Like a GPU it reports a failed kernel late and then refuses every read, and its queued copies to
the host arrive late. It counts the host's waits. It says nothing about a real driver.
"""

import atexit
import sys
import threading
import time
from collections import deque

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
LAG = 40  # kernels; about a step of a small model
aten = torch.ops.aten
CHECKS = {
    aten.nll_loss_forward.default: "t >= 0 && t < n_classes",
    aten.nll_loss_backward.default: None,
    aten.embedding.default: "srcIndex < srcSelectDimSize",
    aten.embedding_dense_backward.default: None,
}


class State:
    kernels = 0
    waits = 0
    stuck = False  # as behind a collective that another rank has missed
    failed_at = None
    error = "CUDA error: device-side assert triggered"


copies = deque()
arriving = threading.RLock()


def fail(error=State.error):
    State.error, State.failed_at = error, State.failed_at or State.kernels


def arrive(upto):
    with arriving:
        while copies and copies[0][0] <= upto and not State.stuck:
            queued, target, values = copies.popleft()
            if State.failed_at is None or queued < State.failed_at:
                target.copy_(values)


def catch_up():
    """The queue empties while the host adds nothing to it."""
    while True:
        kernels = State.kernels
        time.sleep(0.1)
        if State.kernels == kernels:
            arrive(kernels)


def wait():
    State.waits += 1
    arrive(State.kernels)
    if State.failed_at is not None:
        raise RuntimeError(State.error)


def in_range(func, args):
    """What the kernel does with a bad index: it complains, and goes on with garbage."""
    at, limit = {
        aten.nll_loss_forward.default: lambda: (1, args[0].shape[1]),
        aten.nll_loss_backward.default: lambda: (2, args[1].shape[1]),
        aten.embedding.default: lambda: (1, args[0].shape[0]),
        aten.embedding_dense_backward.default: lambda: (1, args[2]),
    }[func]()
    wrong = ((args[at] < 0) | (args[at] >= limit)) & (args[at] != -100)
    if wrong.any() and CHECKS[func]:
        where = "Kernel.cu:1: kernel: block: [0,0,0], thread: [1,0,0]"
        print(f"{where} Assertion `{CHECKS[func]}` failed.", file=sys.stderr)
        fail()
    return (*args[:at], args[at].masked_fill(wrong, 0), *args[at + 1 :])


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        made.values_ = values
        return made

    def __repr__(self):
        return f"SimTensor({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        State.kernels += 1
        arrive(State.kernels - LAG)
        given, (args, kwargs) = args, tree_map(on_host, (args, kwargs))
        to_host = kwargs.get("device") == torch.device("cpu")
        if func is aten.copy_.default and not isinstance(given[0], SimTensor):
            if len(args) > 2 and args[2]:
                copies.append((State.kernels, args[0], args[1].clone()))
                return given[0]
            wait()
        elif to_host or func in (aten._local_scalar_dense.default, aten.nonzero.default):
            wait()
        elif (
            func is aten.addmm.default
            and State.failed_at
            and State.kernels - State.failed_at > LAG // 2
        ):
            raise RuntimeError(
                "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`"
            )
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        result = func(*(in_range(func, args) if func in CHECKS else args), **kwargs)
        if func._schema.is_mutable and result is args[0]:
            return given[0]
        if to_host:
            return result
        made = tree_map(lambda x: cls(x) if isinstance(x, torch.Tensor) else x, result)
        if func.is_view and isinstance(made, SimTensor):
            return return_and_correct_aliasing(func, given, kwargs, made)
        return made


def on_host(thing):
    return thing.values_ if isinstance(thing, SimTensor) else thing


def empty(size, dtype=None, **_):
    return SimTensor(torch.empty(size, dtype=dtype))


def empty_strided(size, stride, dtype=None, **_):
    return SimTensor(torch.empty_strided(size, stride, dtype=dtype))


library = torch.library.Library("aten", "IMPL")
library.impl("empty.memory_format", empty, "PrivateUse1")
library.impl("empty_strided", empty_strided, "PrivateUse1")
torch.__future__.set_overwrite_module_params_on_conversion(True)
threading.Thread(target=catch_up, daemon=True).start()
atexit.register(lambda: print("waits", State.waits))
