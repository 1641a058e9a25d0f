"""`copyto`, for PyTorch tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.graph import increment_version

from peer_dlpack._native import torch_copy
from peer_dlpack.torch._move import is_traced
from peer_dlpack.torch._to import to
from peer_dlpack.torch._tree import PLAIN

Tensors: TypeAlias = "torch.Tensor | Sequence[Tensors] | Mapping[Any, Tensors]"

_LISTS = (list, tuple)


def copyto(dst: Tensors, src: Tensors, *, route: str = "auto") -> None:
    """Copy `src` into `dst`, of the same shape and dtype, or a list or dict of them into another.

    Ordering and autograd are those of `dst.copy_(src)`.
    """
    dsts: list[torch.Tensor] = []
    srcs: list[torch.Tensor] = []
    _pair(dst, src, dsts, srcs)
    if is_traced():
        declined = list(range(len(dsts)))
        for index in declined:
            _check(dsts[index], srcs[index])
    elif declined := torch_copy(dsts, srcs, route, torch.is_grad_enabled(), _check):
        skipped = set(declined)
        increment_version([into for index, into in enumerate(dsts) if index not in skipped])
    else:
        increment_version(dsts)
    for index in declined:
        dsts[index].copy_(to(srcs[index], dsts[index].device, route=route))


def _check(dst: torch.Tensor, src: torch.Tensor) -> None:
    """Refuse what `copy_` would cast or broadcast."""
    if dst.dtype != src.dtype or not (torch.jit.is_tracing() or dst.shape == src.shape):
        raise ValueError(
            f"dst has shape {tuple(dst.shape)} and dtype {dst.dtype}, "
            f"but src has shape {tuple(src.shape)} and dtype {src.dtype}"
        )


def _pair(dst: Any, src: Any, dsts: list[torch.Tensor], srcs: list[torch.Tensor]) -> None:
    """Append the partners, by position in lists and by key in dicts."""
    if isinstance(dst, Mapping) and isinstance(src, Mapping):
        if unmatched := [key for key in (*dst, *src) if key not in dst or key not in src]:
            raise ValueError(f"only one of dst and src has the keys {unmatched[:5]}")
        dst, src = list(dst.values()), [src[key] for key in dst]
    elif isinstance(dst, _LISTS) or isinstance(src, _LISTS):
        dst, src = (it if isinstance(it, _LISTS) else (it,) for it in (dst, src))
        if len(dst) != len(src):
            raise ValueError(f"dst has {len(dst)} tensors, but src has {len(src)}")
    else:
        dsts.append(dst)
        srcs.append(src)
        return
    if not torch.compiler.is_compiling() and PLAIN.issuperset(map(type, dst)):
        # The common case, with no bytecode for each tensor.
        dsts.extend(dst)
        srcs.extend(src)
        return
    for into, source in zip(dst, src, strict=True):
        _pair(into, source, dsts, srcs)
