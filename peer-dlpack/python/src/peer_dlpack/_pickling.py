"""Shared tensors in what `multiprocessing` pickles.

A pickle cannot carry a descriptor. So it names a batch of tensors, which the receiver fetches from
the sender's resource sharer as it unpickles. That is how `multiprocessing` passes sockets too.
"""

import contextlib
import operator
import threading
import weakref
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from peer_dlpack._native import Tensor, is_shared, recv, send

# `batch` is a weak reference. The pickler's memo keeps the batch, so it ends with its pickle.
_pickling = threading.local()


class _Batch:
    """The tensors of one pickle, which cross as one message and hold no descriptor until then."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.count = 0
        self.is_fetched = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickler asks once, right after its first tensor. Earlier ones are another pickle's.
        tensors = self.tensors = [self.tensors.pop()]
        batch = weakref.ref(self)

        def serve(connection: Connection, _pid: int) -> None:
            if (still_open := batch()) is not None:
                still_open.is_fetched = True
            with contextlib.suppress(ConnectionError):  # The receiver has died.
                send(connection, tensors)

        return _fetch, (_sharer().register(serve, tensors.clear), self.count - 1)


def _sharer() -> Any:
    from multiprocessing import resource_sharer

    # The public `DupFd` would hold a descriptor for each tensor.
    return vars(resource_sharer)["_resource_sharer"]


def _fetch(ticket: object, first: int) -> dict[int, Tensor]:
    try:
        with _sharer().get_connection(ticket) as connection:
            return dict(enumerate(recv(connection), first))
    except (EOFError, FileNotFoundError, ConnectionError) as error:
        raise ConnectionError(
            "a shared tensor could not be fetched from the process that pickled it, which must "
            "live until the pickle has been loaded, once; `send` needs neither"
        ) from error


def _reduce(tensor: Tensor) -> tuple[Any, ...]:
    if not is_shared(tensor):
        raise TypeError(f"cannot pickle {tensor}: pass the result of `peer_dlpack.share` instead")
    batch: _Batch | None = getattr(_pickling, "batch", lambda: None)()
    if batch is None or batch.is_fetched:
        batch = _Batch()
        _pickling.batch = weakref.ref(batch)
    batch.tensors.append(tensor)
    batch.count += 1
    return operator.getitem, (batch, batch.count - 1)


def register() -> None:
    ForkingPickler.register(Tensor, _reduce)
