"""Takes the tensors out of nested containers, and puts others in their places."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import torch

Rebuild: TypeAlias = Callable[[Iterator[torch.Tensor]], Any]
Visit: TypeAlias = Callable[[Any], Rebuild | None]

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_ALWAYS_REBUILT = (list, tuple, dict, UserDict)
_COLLECTIONS = (list, tuple, Mapping, deque, UserList, set, frozenset)


def is_container(item: object) -> bool:
    return isinstance(item, _COLLECTIONS) or _is_record(item)


def _is_record(item: object) -> bool:
    is_dataclass = hasattr(type(item), "__dataclass_fields__")
    return (is_dataclass or isinstance(item, SimpleNamespace)) and not isinstance(
        item, _COLLECTIONS
    )


def flatten(tree: Any, tensors: list[torch.Tensor], visit: Visit | None = None) -> Rebuild:
    """Append the tree's tensors, and return what rebuilds it around new tensors.

    `visit` is asked about everything else, and may say how that is rebuilt.
    """
    rebuild = _flatten(tree, tensors, visit, ())
    return (lambda _: tree) if rebuild is None else rebuild


def _flatten(
    tree: Any, tensors: list[torch.Tensor], visit: Visit | None, parents: tuple[int, ...]
) -> Rebuild | None:
    """None for what stays as it is, which includes a reference back to one of `parents`."""
    if type(tree) in _SCALARS:
        return None
    if isinstance(tree, torch.Tensor):
        tensors.append(tree)
        return next
    if visit is not None and (rebuild := visit(tree)) is not None:
        return rebuild
    if not is_container(tree):
        return None
    if _is_record(tree):
        items = list(_attributes(tree).values())
    else:
        items = list(tree.values() if isinstance(tree, Mapping) else tree)
    if not torch.compiler.is_compiling():
        if items and PLAIN.issuperset(map(type, items)):
            # The common case, with no bytecode for each tensor.
            tensors.extend(items)
            return lambda new: _refill(tree, islice(new, len(items)))
        if id(tree) in parents:
            return None
        parents += (id(tree),)
    parts = [_flatten(item, tensors, visit, parents) for item in items]
    if not isinstance(tree, _ALWAYS_REBUILT) and all(part is None for part in parts):
        return None
    pairs = list(zip(items, parts, strict=True))
    return lambda new: _refill(tree, [it if part is None else part(new) for it, part in pairs])


def _refill(container: Any, items: Iterable[Any]) -> Any:
    """A container of the same type, with the same attributes, that holds `items`."""
    kind = type(container)
    if kind is list or isinstance(container, (tuple, set, frozenset)):
        return getattr(kind, "_make", kind)(items)
    if isinstance(container, Mapping):
        return _refill_mapping(container, dict(zip(container, items, strict=True)))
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
    if not isinstance(container, (dict, UserDict)):
        # A shallow copy of it could share its items with the original.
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


def _attributes(item: object) -> dict[str, Any]:
    if dataclasses.is_dataclass(item):
        names = [field.name for field in dataclasses.fields(item)]
    else:
        names = [name for base in type(item).__mro__ for name in getattr(base, "__slots__", ())]
    declared = {name: getattr(item, name) for name in names if hasattr(item, name)}
    return declared | getattr(item, "__dict__", {})


def held_tensors(item: object) -> list[torch.Tensor]:
    """The tensors in the attributes of an object that is no container, and in containers there."""
    tensors: list[torch.Tensor] = []
    if isinstance(item, MappingView):
        flatten(list(item), tensors)  # type: ignore[call-overload]
    elif not isinstance(item, type | ModuleType):
        flatten(_attributes(item), tensors)
    return tensors
