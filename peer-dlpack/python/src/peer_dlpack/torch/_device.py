"""From any spelling of a device to PyTorch's."""

import functools
from typing import TypeAlias

import torch

from peer_dlpack import _native

Device: TypeAlias = "str | int | tuple[int, int] | torch.device"

HOST = -1


def read(device: Device, *, any_type: bool = False) -> tuple[torch.device, int | None]:
    """The device, and its ordinal: `HOST` for the host, and None for the current GPU.

    With `any_type`, PyTorch's other devices, such as "meta", are accepted too, with None.
    """
    try:
        return _read(device)
    except ValueError:
        if not any_type or (other := _other(device)) is None:
            raise
        return other, None
    except TypeError:
        # The cache cannot hold every library's device.
        name = _native.parse_device(device)
    return _read(name)


@functools.lru_cache(maxsize=256, typed=True)
def _read(device: Device) -> tuple[torch.device, int | None]:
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


def _other(device: Device) -> torch.device | None:
    try:
        other = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        return None
    return None if other.type in ("cpu", "cuda") else other


def ordinal(device: Device) -> int:
    """The GPU that `device` means now, or `HOST`."""
    gpu = read(device)[1]
    return int(torch.cuda.current_device()) if gpu is None else gpu
