"""Objects that `to` cannot take apart: those with a `to` of their own, and all the others."""

import copy
import gc
import warnings
from collections import UserDict
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from peer_dlpack.torch._move import Request
from peer_dlpack.torch._tree import SCALARS, is_container

# These lead to the whole program.
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
_MOST_SEARCHED = 2000


def has_to(item: object) -> bool:
    # A mapping may answer every attribute with one of its items.
    owner = type(item) if is_container(item) else item
    return not isinstance(item, type) and callable(getattr(owner, "to", None))


def move_by_own_to(item: Any, request: Request) -> Any:
    if isinstance(item, (dict, UserDict)) and not torch.compiler.is_compiling():
        # The caller's containers never change, but the `to` of a `BatchEncoding` works in place.
        item = copy.copy(item)
    try:
        result = request.call_to(item)
    except (TypeError, ValueError, AttributeError):
        # It may be no PyTorch object at all, such as a quantity with a unit.
        if isinstance(item, torch.nn.Module) or next(_held_tensors(item), None) is not None:
            raise
        return item
    return item if result is None else result


def warn_of_tensors_left_behind(items: list[object], request: Request) -> None:
    """Call it after the move, when the parameters that an optimizer holds have moved too."""
    if request.device is None:
        return
    index = request.device.index if request.gpu is None else request.gpu
    for item in items:
        for tensor in _held_tensors(item):
            is_on_other_gpu = tensor.is_cuda and index not in (None, tensor.device.index)
            if is_on_other_gpu or tensor.device.type != request.device.type:
                warnings.warn(
                    f"a {type(item).__name__} holds a tensor that stays on {tensor.device}; to "
                    "move it, give the class a `to` method or make it a dataclass",
                    stacklevel=4,
                )
                break


def _held_tensors(item: object) -> Iterator[torch.Tensor]:
    """The tensors among the nearest objects that `item` refers to."""
    found, seen = [item], {id(item)}
    for count, holder in enumerate(found):
        if count == _MOST_SEARCHED:
            return
        if issubclass(type(holder), torch.Tensor):
            yield holder
        elif not issubclass(type(holder), _CODE):
            for held in gc.get_referents(holder):
                if type(held) not in SCALARS and id(held) not in seen:
                    seen.add(id(held))
                    found.append(held)
