"""Registers the hook on `aten::copy_`, and turns it on and off."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from peer_dlpack import _native

# Our kernel sits under a backend that nothing uses, where only the filter sends copies.
_OUR_KEY = "PrivateUse3"
_lock = threading.Lock()


def install() -> None:
    """Send PyTorch's own copies between devices through the library, in every thread.

    Results, errors and ordering stay PyTorch's. It creates no CUDA context, and calling it twice is
    harmless. It needs PyTorch 2.9.
    """
    _register()
    _native.torch_set_installed(True)


def uninstall() -> None:
    """Leave all copies to PyTorch again. Calling it twice is harmless."""
    _native.torch_set_installed(False)


def rerouted(function: Callable[[], Any], route: str) -> Any:
    """Call `function` as if installed, on this thread alone. On an old PyTorch, only call it."""
    with contextlib.suppress(RuntimeError):
        _register()
    return _native.torch_rerouted(function, route)


def _register() -> None:
    try:
        get_kernel = torch.library.get_kernel
        with _lock:
            _kernels(get_kernel)
    except (AttributeError, RuntimeError) as error:
        raise RuntimeError(
            f"install() needs the dispatcher hook of PyTorch 2.9 or newer, and PyTorch "
            f"{torch.__version__} lacks it: {error}"
        ) from error


@functools.cache
def _kernels(get_kernel: Callable[[str, str], object]) -> object:
    """Registers the kernels once. They last as long as the result does."""

    def keys(name: str) -> int:
        return int(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr())

    library = torch.library.Library("aten", "IMPL")
    library.impl("copy_", _native.torch_copy_kernel, _OUR_KEY)
    # PyTorch has one kernel of `copy_` for all devices, so the host's key reaches it too.
    _native.torch_register_filter(keys("CPU"), keys(_OUR_KEY))
    # PyTorch unregisters our kernel at exit. This keeps it alive under a thread that is inside it.
    return library, get_kernel("aten::copy_", _OUR_KEY)
