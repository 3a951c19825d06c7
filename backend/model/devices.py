"""Which device runs a model, and what it cannot do on this machine."""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from reasonscope.backend.kernels.linear import has_cpu_kernels
from reasonscope.errors import UserError

_APPLE_TURN = threading.RLock()
_PAUSE_OPENMP = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
_SOFT_PAUSE = 1


def find_device(name: str) -> torch.device:
    """The device of this name. "auto" is an NVIDIA GPU that works, or else the CPU."""
    if name == "auto":
        name = "cuda" if _found() == "cuda" and not unused_gpu() else "cpu"
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "cuda" and (problem := _nvidia_problem(int(number) if number.isdigit() else 0)):
        raise UserError(f'The device "{name}" cannot be used. {problem}')
    if kind != _found() or number not in ["", *map(str, range(torch.accelerator.device_count()))]:
        raise UserError(f'This machine has no device "{name}": set device to "auto" or "cpu".')
    return torch.device(kind, int(number or 0))


def unused_gpu() -> str | None:
    """Why "auto" passes over this machine's GPU, and what to do. None if it has none to pass."""
    if _found() == "mps":
        return 'Apple GPUs are untested. To try this one, set device to "mps".'
    if _found() == "cuda" and torch.version.hip:
        return 'AMD GPUs are untested. To try this one, set device to "cuda".'
    return _nvidia_problem(0)


def _found() -> str | None:
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


def _nvidia_problem(index: int) -> str | None:
    if _found() == "cuda":
        return None if torch.version.hip else _too_old(index)
    if not shutil.which("nvidia-smi"):  # it comes with the driver
        return None
    if not torch.version.cuda:
        return f"This build of torch ({torch.__version__}) has no CUDA. Install one that has."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"CUDA {torch.version.cuda} does not start: {_first_sentence(error)}. Check "
            "CUDA_VISIBLE_DEVICES, update the driver, or install torch for the CUDA version that "
            "nvidia-smi shows."
        )
    return None


def _too_old(index: int) -> str | None:
    """torch counts a card as available even if it has no kernels for it."""
    if index >= torch.accelerator.device_count():
        return None
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor >= min(built, default=0):
        return None
    return (
        f"The {torch.cuda.get_device_name(index)} is older than this build of torch supports. "
        "Install torch for an earlier CUDA version."
    )


def describe(device: torch.device) -> str:
    """A device's name for people, such as "cuda:0 (NVIDIA H100)" or "cpu"."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if _is_cuda(device) else str(device)


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies in bfloat16 itself. Of CPUs, only x86 ones have been tried."""
    if device.type == "cpu":
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return native and has_cpu_kernels(torch.bfloat16)
    return _is_cuda(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def has_triton(device: torch.device) -> bool:
    """Whether the engine may use its own kernels, compiled layers and graphs."""
    return _is_cuda(device) and not triton_problem(device)


@functools.cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton does not run on this CUDA device. torch is then kept from using it too."""
    problem: str | None
    if torch.version.hip:
        problem = "the engine's kernels are for NVIDIA GPUs"
    elif not has_bfloat16(device):
        problem = "the engine's kernels need an Ampere GPU or a later one"
    else:
        problem = _try_triton(device)
    # Newer releases of torch send some of their own products through Triton.
    if problem and (native := getattr(torch.backends, "python_native", None)):
        native.triton.enabled = False
    return problem


def _try_triton(device: torch.device) -> str | None:
    """Build a kernel in an empty cache, since an earlier build would hide a missing compiler."""
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, TRITON_CACHE_DIR=empty):
        try:
            from reasonscope.backend.kernels.triton_attention import launch_trial

            launch_trial(device)
        except Exception as error:
            return (
                f"it failed to build a kernel ({_first_sentence(error)}). It needs a C compiler "
                "and Python's headers, which on Debian and Ubuntu are gcc and python3-dev"
            )
    return None


def turn(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Hold this to use the device. Two threads on an Apple GPU at once crash the process."""
    return _APPLE_TURN if device.type == "mps" else contextlib.nullcontext()


def hand_over_cores(device: torch.device) -> None:
    """End this thread's OpenMP helpers, before another thread computes on a CPU.

    Once two threads have helpers, OpenMP puts them to sleep after each operation, and waking them
    takes a third of a small model's step. They start again when this thread next needs them.
    """
    if device.type == "cpu" and _PAUSE_OPENMP:
        _PAUSE_OPENMP(_SOFT_PAUSE)


@contextlib.contextmanager
def memory_cap(device: torch.device, memory_gb: float | None) -> Iterator[None]:
    """Meanwhile, torch allocates at most `memory_gb` on a CUDA device, in the whole process."""
    if memory_gb is None or not _is_cuda(device):
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(before, memory_gb * 1e9 / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def _is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).split(". ")[0][:200].rstrip(".")
