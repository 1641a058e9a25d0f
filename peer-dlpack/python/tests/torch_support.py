"""PyTorch, and ways to make and compare its tensors."""

import contextlib

import pytest
from support import need

import peer_dlpack as pd

torch = need("torch")

# The same checks run on the host, where `route="staged"` forces the copy.
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def random_bytes(count, device="cuda"):
    words = torch.empty((count + 7) // 8, dtype=torch.int64, device=device)
    return words.random_(-(1 << 63), None).view(torch.uint8)[:count]


def assert_same_bytes(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (
        it.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        for it in (actual.to(expected.device), expected)
    )
    if not torch.equal(actual, expected):
        wrong = (actual != expected).to(torch.uint8)
        pytest.fail(f"of {len(wrong)} bytes, the first that is wrong is at {int(wrong.argmax())}")


def delay(seconds=0.05):
    """Keeps the current stream busy."""
    torch.cuda._sleep(int(seconds * 1.5e9))


@contextlib.contextmanager
def installed():
    pd.torch.install()
    try:
        yield
    finally:
        pd.torch.uninstall()


@contextlib.contextmanager
def counting():
    """Gives a dict, which afterwards has the bytes moved by each kind of route that was used."""
    before, moved = pd.stats(), {}
    yield moved
    for kind, counts in pd.stats().items():
        if counts != before[kind]:
            moved[kind] = counts["bytes"] - before[kind]["bytes"]


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as quantization libraries have."""

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args = [it.inner if isinstance(it, cls) else it for it in args]
        result = function(*args, **(kwargs or {}))
        return cls(result) if isinstance(result, torch.Tensor) else result
