"""From any spelling of a device to PyTorch's."""

import contextlib
import functools
from typing import TypeAlias

import torch

from peer_dlpack import _native

Device: TypeAlias = "str | int | tuple[int, int] | torch.device"

HOST = -1
# A device that only PyTorch knows, such as "meta".
OTHER = -2


def read(device: Device) -> tuple[torch.device, int | None]:
    """The device, and its ordinal: `HOST`, `OTHER`, or None for the current GPU."""
    try:
        return _read(device)
    except TypeError:
        # The cache cannot hold every library's device.
        name = _native.parse_device(device)
    return _read(name)


@functools.lru_cache(maxsize=256, typed=True)
def _read(device: Device) -> tuple[torch.device, int | None]:
    with contextlib.suppress(RuntimeError):
        other = torch.device(str(device).strip().lower())
        if other.type not in ("cpu", "cuda"):
            return other, OTHER
    name = _native.parse_device(device)
    if name == "cpu":
        return torch.device(name), HOST
    if not torch.cuda.is_available():
        raise RuntimeError(f"cannot use {name}: PyTorch finds no CUDA driver or no GPU")
    gpu = None if name == "cuda" else int(name.partition(":")[2])
    if gpu is not None and gpu >= torch.cuda.device_count():
        raise ValueError(
            f"there is no GPU {gpu}: PyTorch sees {torch.cuda.device_count()}; "
            "check the ordinal and CUDA_VISIBLE_DEVICES"
        )
    torch.cuda.init()
    return torch.device(name), gpu


def ordinal(device: Device) -> int:
    """The GPU that `device` means now, or `HOST`."""
    target, gpu = read(device)
    if gpu == OTHER:
        raise ValueError(f'{target} is neither the host nor a GPU; pass "cpu" or such as "cuda:0"')
    return int(torch.cuda.current_device()) if gpu is None else gpu
