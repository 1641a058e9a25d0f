"""Registers the hook on `aten::copy_`, and turns it on and off."""

import contextlib
import functools
import threading
import weakref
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
        # It came with 2.9, the oldest dispatcher that the filter is known to work with.
        _ = torch.library.get_kernel
        with _lock:
            _library()
    except (AttributeError, RuntimeError) as error:
        raise RuntimeError(
            f"install() needs the dispatcher hook of PyTorch 2.9 or newer, and PyTorch "
            f"{torch.__version__} lacks it: {error}"
        ) from error


@functools.cache
def _library() -> object:
    """Registers the kernels once. Ours in Python lasts as long as the result does."""

    def keys(name: str) -> int:
        return int(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr())

    library = torch.library.Library("aten", "IMPL")
    library.impl("copy_", _native.torch_copy_kernel, _OUR_KEY)
    # PyTorch has one kernel of `copy_` for all devices, so the host's key reaches it too.
    _native.torch_register_filter(keys("CPU"), keys(_OUR_KEY))
    # PyTorch's finalizer would unregister it before the last exit handlers have run.
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
    return library
