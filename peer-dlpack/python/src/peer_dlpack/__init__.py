"""Moves DLPack tensors between GPUs and the host, with or without working peer access.

Importing this package touches no driver and starts no thread. `peer_dlpack.torch`, which takes and
returns PyTorch objects, imports PyTorch on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from peer_dlpack import _pickling
from peer_dlpack._errors import CopyRequiredError
from peer_dlpack._native import (
    Route,
    Tensor,
    Verdict,
    __version__,
    clear_verdicts,
    copy_blocks,
    copyto,
    empty,
    get_num_threads,
    is_available,
    pin,
    pinned_bytes,
    pinned_limit,
    recv,
    route,
    send,
    set_num_threads,
    set_pinned_limit,
    share,
    stats,
    synchronize,
    to,
    to_many,
    trim,
    verdicts,
    view,
    warm_up,
)

__all__ = [
    "CopyRequiredError",
    "Route",
    "Tensor",
    "Verdict",
    "__version__",
    "clear_verdicts",
    "copy_blocks",
    "copyto",
    "empty",
    "get_num_threads",
    "is_available",
    "pin",
    "pinned_bytes",
    "pinned_limit",
    "recv",
    "route",
    "send",
    "set_num_threads",
    "set_pinned_limit",
    "share",
    "stats",
    "synchronize",
    "to",
    "to_many",
    "trim",
    "verdicts",
    "view",
    "warm_up",
]

_pickling.register()

if TYPE_CHECKING:
    from peer_dlpack import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name == "torch":
            return importlib.import_module("peer_dlpack.torch")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
