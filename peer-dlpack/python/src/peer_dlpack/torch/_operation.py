"""Runs a whole operation on one device."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar, cast

import torch

from peer_dlpack.torch._copy import copyto
from peer_dlpack.torch._device import Device, ordinal, read
from peer_dlpack.torch._move import Request, move
from peer_dlpack.torch._tree import flatten

P = ParamSpec("P")
R = TypeVar("R")


def on_device(
    function: Callable[P, R],
    device: Device,
    *,
    inplace: Collection[int | str] = (),
    route: str = "auto",
) -> Callable[P, R]:
    """Wrap `function` so that its tensors move to `device`, which is current while it runs.

    Operands that it changes are copied back. PyTorch's own in-place operations and `out=` are
    noticed; name in `inplace`, by position or name, those that a foreign kernel writes. Results
    stay on `device`, except that a changed operand is returned as the caller's own tensor.
    """
    if isinstance(inplace, str):
        inplace = (inplace,)

    @functools.wraps(function, updated=())
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        gpu = ordinal(device)
        written = _written(function, inplace, args, kwargs)
        originals: list[torch.Tensor] = []
        rebuild = flatten((args, kwargs), originals)
        records = torch.is_grad_enabled()
        # Tensors made in inference mode would not count their changes.
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            moved = move(originals, Request(read(device)[0], gpu, route))
        copies = {
            id(copy): (original, copy, copy._version)
            for original, copy in zip(originals, moved, strict=True)
            if copy is not original
        }
        moved_args, moved_kwargs = rebuild(iter(moved))
        with torch.cuda.device(gpu):  # It does nothing for the host's -1.
            result = function(*moved_args, **moved_kwargs)

        changed = {
            key: (original, copy)
            for key, (original, copy, version) in copies.items()
            if copy._version != version or id(original) in written
        }
        if not changed:
            return result
        for original, copy in changed.values():
            # As `out=` does with an empty tensor.
            if original.shape != copy.shape and original.numel() == 0:
                original.resize_(copy.shape)
        dsts, srcs = zip(*changed.values(), strict=True)
        copyto(dsts, srcs, route=route)
        outputs: list[torch.Tensor] = []
        rebuild = flatten(result, outputs)
        return cast(R, rebuild(changed.get(id(output), (output,))[0] for output in outputs))

    return run


def _written(
    function: Callable[..., Any],
    inplace: Collection[int | str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> set[int]:
    """The ids of the tensors in `out=` and in the arguments that `inplace` names."""
    given: dict[int | str, Any] = dict(enumerate(args))
    given.update(kwargs.items())
    if any(key not in given for key in inplace):
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(enumerate(bound.arguments.values())) | given
        given.update(bound.arguments.items())
    if missing := [key for key in inplace if key not in given]:
        raise TypeError(f"inplace names {missing}, but the call has no such argument")
    tensors: list[torch.Tensor] = []
    flatten([kwargs.get("out"), *(given[key] for key in inplace)], tensors)
    return set(map(id, tensors))
