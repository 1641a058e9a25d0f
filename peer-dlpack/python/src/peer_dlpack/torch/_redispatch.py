"""Calls an operator from `__torch_dispatch__` as PyTorch would have gone on with it.

PyTorch turns off every key above Python there, for the operator and for all that its kernel calls.
Some of those keys decide what the kernel's own calls compute, so they are turned on again.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

_Key = torch._C.DispatchKey
_AUTOCAST = (_Key.AutocastCUDA, _Key.AutocastCPU)


def _key_set(keys: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, map(torch._C.DispatchKeySet, keys))


# Without these a kernel's `conj()` is ignored.
_LAZY_VALUES = (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor)
_LAZY_VALUE_SET = _key_set(_LAZY_VALUES)


def _has_kernel(function: Any, key: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key))


def is_composite(function: Any) -> bool:
    """Whether it only calls other operators. Autograd takes those apart, unless it is off."""
    is_cuda_own = _has_kernel(function, _Key.CUDA)
    return _has_kernel(function, _Key.CompositeImplicitAutograd) and not is_cuda_own


def decompose(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Views are tracked within it, as `matmul` picks its kernel by that."""
    call = functools.partial(function._op_dk, _Key.CompositeImplicitAutograd, *args, **kwargs)
    return _with_callers_keys(_keys_to_restore(function, _Key.ADInplaceOrView), call)


def redispatch(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if function.namespace != "aten":
        return _with_callers_keys(_keys_to_restore(function), lambda: function(*args, **kwargs))
    # Autocast stays off: the caller's state does not say whether an outer operator has applied it.
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUE_SET
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        return function(*args, **kwargs)


@functools.cache
def _keys_to_restore(function: Any, *more: Any) -> Any:
    """A key for which the operator has a kernel has done its work, and stays off."""
    unused = [it for it in (*_AUTOCAST, *more) if not _has_kernel(function, it)]
    return _key_set([*_LAZY_VALUES, _Key.PythonTLSSnapshot, *unused])


def _with_callers_keys(keys: Any, call: Any) -> Any:
    """Calls `call` with `keys` as they were when the operator was called."""
    included = torch._C._dispatch_tls_local_include_set()
    others = torch._C._dispatch_tls_local_exclude_set() - keys
    with torch._C._RestorePythonTLSSnapshot():
        excluded = others | (torch._C._dispatch_tls_local_exclude_set() & keys)
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            return call()
