"""The handle of an offloaded module, which puts its weights back."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import TypeAlias

import torch

from peer_dlpack.torch._streamed import Streamed
from peer_dlpack.torch._streamer import Streamer, Weight, over
from peer_dlpack.torch._to import to
from peer_dlpack.torch._weights import (
    Exchange,
    Slot,
    exchange_all,
    is_memory,
    slots_of,
    take_apart,
    with_gradient_of,
)

# `Offload._moved`, which moves each block once.
_Moved: TypeAlias = Callable[[Weight | int, torch.device], torch.Tensor]


@dataclasses.dataclass
class Origin:
    """What `remove` needs to know of one parameter or buffer."""

    # As it is while offloaded.
    tensor: torch.Tensor
    home: torch.device
    # As it was, with its leaves, if it was on the store. Otherwise its memory is let go.
    original: torch.Tensor | None
    leaves: list[torch.Tensor]


class Offload:
    """What `offload` returns. The module stays offloaded if this is dropped."""

    def __init__(self, module: torch.nn.Module, device: torch.device, store: torch.device) -> None:
        self._module, self._device, self._store = module, device, store
        self._origins: dict[int, Origin] = {}
        self._streamer: Streamer | None = None
        # Each resident block by its storage, and its old bytes if they are still on the store.
        self._resident: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def remove(self) -> None:
        """Put the weights back where they were, with any changes, and free the GPU's memory.

        It waits for the GPU. Calling it twice is harmless.
        """
        if self._origins:
            with plain_pytorch():
                synchronize(self._device)
                slots, moved = slots_of(self._module).values(), functools.cache(self._moved)
                exchange_all([it for slot in slots if (it := self._restoring(slot, moved))])
            self._origins, self._resident = {}, {}
        if self._streamer is not None:
            self._streamer.close()

    def _moved(self, block: Weight | int, home: torch.device) -> torch.Tensor:
        """A block's bytes on `home`: where they were before, if that still holds them."""
        if isinstance(block, Weight):
            return to(block.store, home)
        memory, before = self._resident[block]
        values = to(memory, home, copy=True)
        is_unchanged = before is not None and before.device == home and torch.equal(before, values)
        return before if is_unchanged else values

    def _at_home(
        self, leaf: torch.Tensor, home: torch.device, kept: torch.Tensor | None, moved: _Moved
    ) -> torch.Tensor:
        """The leaf on `home`, with its ties: `kept`, which it once was, if that holds it."""
        if is_memory(leaf) and isinstance(leaf, Streamed):
            memory = moved(leaf._weight, home)
        elif is_memory(leaf) and (block := torch._C._storage_id(leaf)) in self._resident:
            memory = moved(block, home)
        else:
            return to(leaf.detach(), home, copy=True)
        start = memory.storage_offset() + leaf.storage_offset() * leaf.itemsize
        restored = over(memory.untyped_storage(), start, leaf)
        return kept if kept is not None and _is_same(restored, kept) else restored

    def _restoring(self, slot: Slot, moved: _Moved) -> Exchange | None:
        tensor, origin = slot.tensor, self._origins.get(id(slot.tensor))
        if origin is None and tensor.device != self._device:
            return None
        # One that the module has made meanwhile goes where the others were.
        home = (origin or next(iter(self._origins.values()))).home
        leaves: list[torch.Tensor] = []
        assemble = take_apart(tensor, leaves)
        kept = origin.leaves if origin and len(origin.leaves) == len(leaves) else []
        new = [self._at_home(it, home, old, moved) for it, old in zip_longest(leaves, kept)]
        if origin and origin.original is not None and list(map(id, new)) == list(map(id, kept)):
            restored = origin.original
        else:
            restored = assemble(iter(new), home)
        return Exchange(slot, with_gradient_of(slot, restored))


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = is_memory(second) and (first.dtype, first.device) == (second.dtype, second.device)
    return is_alike and bool(first.is_set_to(second))


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """The caller's modes must not shape the tensors that outlive the call."""
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        yield


def synchronize(*devices: torch.device) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
