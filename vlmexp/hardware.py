"""The device and precision to run in, and the memory that a run took."""

import ctypes
import platform
import resource
import sys

import torch

from vlmexp.errors import VlmexpError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise VlmexpError("CUDA was asked for, but PyTorch sees no CUDA device.")
    if name == "cuda":  # srun may show each task only its own GPU
        return torch.device(name, local_rank % torch.cuda.device_count())
    return torch.device(name)


def count_devices(accelerator: str, wanted: int | str) -> int:
    """How many processes to run on this machine."""
    if pick_device(accelerator).type == "cpu":
        return 1 if wanted == "auto" else int(wanted)
    present = torch.cuda.device_count()
    if wanted != "auto" and int(wanted) > present:
        raise VlmexpError(f"trainer.devices is {wanted}, but PyTorch sees {present} GPU(s).")
    return present if wanted == "auto" else int(wanted)


def planned_devices(accelerator: str, wanted: int | str) -> tuple[torch.device, int]:
    """The kind and number that the settings ask for, even on a login node that has none."""
    is_cuda = accelerator == "cuda" or (accelerator == "auto" and torch.cuda.is_available())
    present = torch.cuda.device_count() if is_cuda else 0
    return torch.device("cuda" if is_cuda else "cpu"), max(present, 1) if wanted == "auto" else int(wanted)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware computes it natively, since emulation is slower than float32."""
    if name == "auto":
        if device.type == "cuda":
            native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
        return torch.bfloat16 if native else torch.float32
    return DTYPES[name]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def return_freed_memory() -> None:
    """Make glibc hand large blocks back when they are freed.

    Left alone, it keeps each gathered layer's memory in a heap that never shrinks, and sharding saves nothing on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)


def peak_memory(device: torch.device) -> dict[str, int]:
    """Bytes at the peak of this process: resident on the host, and allocated on the GPU if there is one."""
    peak = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
    if device.type == "cuda":
        peak["cuda"] = torch.cuda.max_memory_allocated(device)
    return peak
