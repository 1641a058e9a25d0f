"""Takes the tensors out of nested containers, and puts others in their places."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.compiler import is_compiling

Rebuild: TypeAlias = Callable[[Iterator[torch.Tensor]], Any]
Visit: TypeAlias = Callable[[Any], Rebuild | None]

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
BASIC = (list, tuple, dict, UserDict)
_COLLECTIONS = (list, tuple, Mapping, deque, UserList, set, frozenset)


def is_container(item: object) -> bool:
    return isinstance(item, _COLLECTIONS) or _is_record(item)


def _is_record(item: object) -> bool:
    if isinstance(item, _COLLECTIONS):
        return False
    return isinstance(item, SimpleNamespace) or hasattr(type(item), "__dataclass_fields__")


def flatten(tree: Any, tensors: list[torch.Tensor], visit: Visit | None = None) -> Rebuild:
    """Append the tree's tensors, and return what rebuilds it around new tensors.

    `visit` is asked about everything else, and may say how that is rebuilt. Without it, only the
    basic containers are entered.
    """
    rebuild = _flatten(tree, tensors, visit, (), True)
    return (lambda _: tree) if rebuild is None else rebuild


def _flatten(
    item: Any,
    tensors: list[torch.Tensor],
    visit: Visit | None,
    parents: tuple[int, ...],
    is_basic: bool,
) -> Rebuild | None:
    """None for what stays as it is, which includes a reference back to one of `parents`."""
    if type(item) in SCALARS:
        return None
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return next
    if visit is not None and (rebuild := visit(item)) is not None:
        return rebuild
    if not (isinstance(item, BASIC) or (visit is not None and is_container(item))):
        return None
    items = _contents(item)
    if not is_compiling():
        if items and PLAIN.issuperset(map(type, items)):
            # The common case, with no bytecode for each tensor.
            tensors.extend(items)
            return lambda new: _refill(item, islice(new, len(items)))
        if id(item) in parents:
            return None
        parents += (id(item),)
    # Basic containers are always new in the result. Any other is only if something in it moves.
    is_basic = is_basic and isinstance(item, BASIC)
    pairs = [(it, _flatten(it, tensors, visit, parents, is_basic)) for it in items]
    if not is_basic and all(part is None for _, part in pairs):
        return None
    return lambda new: _refill(item, [it if part is None else part(new) for it, part in pairs])


def _contents(container: Any) -> list[Any]:
    if _is_record(container):
        return list(_attributes(container).values())
    return list(container.values() if isinstance(container, Mapping) else container)


def _refill(container: Any, items: Iterable[Any]) -> Any:
    """A container of the same type, with the same attributes, that holds `items`."""
    kind = type(container)
    if kind is list or isinstance(container, (tuple, set, frozenset)):
        return getattr(kind, "_make", kind)(items)
    if isinstance(container, Mapping):
        return _refill_mapping(container, dict(zip(container, items, strict=True)))
    if _is_record(container) and is_compiling():
        return kind(**dict(zip(_attributes(container), items, strict=True)))
    result = copy.copy(container)
    if _is_record(container):
        for name, item in zip(_attributes(container), items, strict=True):
            # It may be frozen.
            object.__setattr__(result, name, item)
    else:
        result.clear()
        result.extend(items)
    return result


def _refill_mapping(container: Any, items: dict[Any, Any]) -> Any:
    kind = type(container)
    if kind is dict:
        return items
    if is_compiling() or not isinstance(container, (dict, UserDict)):
        # A shallow copy cannot be traced, and another mapping's could share the original's items.
        return kind(items)
    try:
        result = copy.copy(container)
        if kind is OrderedDict:
            result.update(items)
        else:
            # Some subclasses forbid `update`.
            for key, item in items.items():
                result[key] = item
    except (TypeError, AttributeError, NotImplementedError, RuntimeError):
        # It is read-only.
        return kind(items)
    return result


def _attributes(record: Any) -> dict[str, Any]:
    fields = dataclasses.fields(record) if hasattr(type(record), "__dataclass_fields__") else ()
    declared = {it.name: getattr(record, it.name) for it in fields if hasattr(record, it.name)}
    return declared if fields and is_compiling() else declared | getattr(record, "__dict__", {})
