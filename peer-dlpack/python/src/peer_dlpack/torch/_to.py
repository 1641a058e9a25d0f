"""`to`, for tensors, containers, modules and whatever has a `to` of its own."""

from collections.abc import Iterator
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from peer_dlpack._native import torch_is_small_host_move
from peer_dlpack.torch._device import Device, ordinal, read
from peer_dlpack.torch._move import Request, is_traced, move
from peer_dlpack.torch._tree import Rebuild, flatten, held_tensors, is_container

T = TypeVar("T")


def to(
    x: T,
    device: "Device | torch.dtype | torch.Tensor | None",
    dtype: torch.dtype | None = None,
    *,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = torch.preserve_format,
    ties: bool = True,
    route: str = "auto",
) -> T:
    """`Tensor.to` for a tensor, a module, or nested containers of them, as one batch.

    Modules change in place, and any other object with a `to` of its own is moved by that. Tensors
    that are the same memory stay so, unless `ties` is false. A tensor that is already on `device`
    is returned as it is, unless `copy` is true or `route` is "staged".
    """
    if isinstance(device, torch.dtype):
        device, dtype = None, device
    elif _is_example(device):
        device, dtype = device.device, dtype or device.dtype  # type: ignore[union-attr]
    options: dict[str, Any] = {}
    if dtype is not None:
        options["dtype"] = dtype
    if non_blocking:
        options["non_blocking"] = True
    if memory_format is not torch.preserve_format and memory_format is not None:
        options["memory_format"] = memory_format

    target, gpu = device, None
    if device is not None and not is_compiling():
        target, gpu = read(device, any_type=True)
        if options or target.type not in ("cpu", "cuda"):
            gpu = None
        elif torch_is_small_host_move(x, gpu, route):
            return x.to(target)  # type: ignore[attr-defined, no-any-return]
        elif gpu is None:
            gpu = ordinal(device)
    if copy:
        options["copy"] = True
    request = Request(target, gpu, route, options)
    if isinstance(x, torch.Tensor):
        return cast(T, move([x], request)[0])
    if not is_container(x) and not _has_to(x):
        raise TypeError(
            f"expected a tensor, a module, or a container of them, not {type(x).__name__}; "
            "peer_dlpack.to takes other libraries' tensors"
        )
    return cast(T, _move_tree(x, request, ties))


def _is_example(device: object) -> bool:
    """Whether it is the tensor of `Tensor.to(other)`. One integer is a GPU's ordinal."""
    return isinstance(device, torch.Tensor) and (device.is_floating_point() or device.numel() != 1)


def _has_to(item: object) -> bool:
    # A mapping may answer every attribute with one of its items.
    owner = type(item) if is_container(item) else item
    return not isinstance(item, type) and callable(getattr(owner, "to", None))


def _move_tree(tree: object, request: Request, ties: bool) -> Any:
    tensors: list[torch.Tensor] = []
    modules: list[torch.nn.Module] = []
    others: list[object] = []
    takes_modules = ties and request.gpu is not None and not request.options and not is_traced()

    def visit(item: Any) -> "Rebuild | None":
        has_to = _has_to(item)
        if has_to or not is_container(item):
            others.append(item)
        if not has_to:
            return None
        if takes_modules and getattr(item.to, "__func__", None) is torch.nn.Module.to:
            modules.append(item)
            return lambda _: item
        return lambda _: request.call_to(item)

    rebuild = flatten(tree, tensors, visit)
    if not is_compiling():
        _refuse_hidden_tensors(others, request)
    state = [tensor for module in modules for tensor in _state(module)]
    results = move(tensors + state, request, len(tensors))
    if modules:
        _apply(modules, state, results[len(tensors) :], request)
    return rebuild(iter(results) if ties else _parted(results))


def _refuse_hidden_tensors(items: list[object], request: Request) -> None:
    hidden = [(item, it) for item in items if not _has_to(item) for it in held_tensors(item)]
    if not hidden or request.device is None:
        return
    # A module's parameters move in place, so an optimizer that holds them is not left behind.
    modules = [it for it in items if isinstance(it, torch.nn.Module)]
    in_place = {id(it) for module in modules for it in module.parameters()}
    index = request.device.index if request.gpu is None else request.gpu
    for item, tensor in hidden:
        is_on_other_gpu = tensor.is_cuda and index not in (None, tensor.device.index)
        is_elsewhere = is_on_other_gpu or tensor.device.type != request.device.type
        if is_elsewhere and id(tensor) not in in_place:
            raise TypeError(
                f"a {type(item).__name__} holds a tensor on {tensor.device}, which would stay "
                "there; give it a `to` method, make it a dataclass, or leave it out"
            )


def _state(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    for parameter in module.parameters():
        yield parameter
        if parameter.grad is not None:
            yield parameter.grad
    yield from module.buffers()


def _apply(
    modules: list[torch.nn.Module],
    state: list[torch.Tensor],
    results: list[torch.Tensor],
    request: Request,
) -> None:
    """Put the results in the places of the modules' tensors, as `Module.to` would."""
    moved = {id(it): (it._cdata, result) for it, result in zip(state, results, strict=True)}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved:
            # An override of `_apply` may bring tensors that the module did not register.
            return move([tensor], request)[0]
        contents, result = moved[id(tensor)]
        # A tied tensor comes again, and may have been swapped with its result the first time.
        return result if tensor._cdata == contents else tensor

    for module in modules:
        module._apply(convert)


def _parted(results: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The results, with a copy for each that shares memory with an earlier one."""
    if is_traced():
        return iter([it.clone() for it in results])
    seen, parted = set(), []
    for result in results:
        has_storage = torch._C._has_storage(result)
        memory = result.untyped_storage()._cdata if has_storage else id(result)
        parted.append(result.clone() if memory in seen else result)
        seen.add(memory)
    return iter(parted)
