"""Shared tensors in what `multiprocessing` pickles.

A pickle cannot carry a descriptor. So it names a batch of tensors, which the receiver fetches from
the sender's resource sharer as it unpickles. That is how `multiprocessing` passes sockets too.
"""

import contextlib
import logging
import operator
import threading
import time
import weakref
from multiprocessing import AuthenticationError, context, util
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from peer_dlpack._native import Tensor, is_shared, recv, send, share

# How long the exit waits for a pickle to be loaded. A new process must first import its modules.
_GRACE_SECONDS, _SPAWN_GRACE_SECONDS = 1, 60

# `batch` is a weak reference. The pickler's memo keeps the batch, so it ends with its pickle.
_pickling = threading.local()
_unfetched: set["_Ticket"] = set()


class _Ticket:
    """The tensors of one pickle, which cross as one message and hold no descriptor until then."""

    def __init__(self, first: Tensor) -> None:
        self.tensors = [first]
        self.is_closed = threading.Event()
        is_spawning = context.get_spawning_popen() is not None
        self.grace = _SPAWN_GRACE_SECONDS if is_spawning else _GRACE_SECONDS
        _unfetched.add(self)

    def serve(self, connection: Connection, _pid: int) -> None:
        with contextlib.suppress(ConnectionError):  # The receiver has died.
            send(connection, self.tensors)

    def close(self) -> None:
        self.tensors.clear()
        self.is_closed.set()
        _unfetched.discard(self)


class _Batch:
    """Stands for a ticket in a pickle. A pickler reduces it once, right after its first tensor."""

    def __init__(self, first: Tensor) -> None:
        self.ticket, self.count = _Ticket(first), 1
        self.picklers = 0

    def add(self, tensor: Tensor) -> bool:
        if self.picklers > 1 or self.ticket.is_closed.is_set():
            return False
        self.ticket.tensors.append(tensor)
        self.count += 1
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        self.picklers += 1
        # A second pickler, as of a nested `dumps`, takes the tensor that it has just added.
        ticket = self.ticket if self.picklers == 1 else _Ticket(self.ticket.tensors.pop())
        return _fetch, (_sharer().register(ticket.serve, ticket.close), self.count - 1)


def _sharer() -> Any:
    from multiprocessing import resource_sharer

    # The public `DupFd` would hold a descriptor for each tensor.
    return vars(resource_sharer)["_resource_sharer"]


def _fetch(name: object, first: int) -> dict[int, Tensor]:
    try:
        with _sharer().get_connection(name) as connection:
            return dict(enumerate(recv(connection), first))
    except (EOFError, FileNotFoundError, ConnectionError, AuthenticationError) as error:
        message = (
            "a shared tensor could not be fetched from the process that pickled it, which must be "
            "a relative and live until the pickle has been loaded, once; if it is, see its errors"
        )
        # A `multiprocessing.Pool` takes any OSError for the end of its results, and says nothing.
        logging.getLogger("peer_dlpack").warning(message)
        raise ConnectionError(message) from error


def _reduce(tensor: Tensor) -> tuple[Any, ...]:
    if not is_shared(tensor):
        raise TypeError(f"cannot pickle {tensor}: pass the result of `peer_dlpack.share` instead")
    # Notes the work on this thread's current streams, as another thread sends the tensor.
    share(tensor)
    batch: _Batch | None = getattr(_pickling, "batch", lambda: None)()
    if batch is None or not batch.add(tensor):
        batch = _Batch(tensor)
        _pickling.batch = weakref.ref(batch)
    return operator.getitem, (batch, batch.count - 1)


def _wait_for_fetches() -> None:
    start = time.monotonic()
    # A queue has just been closed, and its thread may have yet to pickle the last item.
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(max(0, start + 0.25 - time.monotonic()))
    for ticket in list(_unfetched):
        ticket.is_closed.wait(start + ticket.grace - time.monotonic())


def _watch_exit(_: object = None) -> None:
    _unfetched.clear()
    # After queues are closed (10), and before the resource sharer's socket is removed (0).
    util.Finalize(None, _wait_for_fetches, exitpriority=5)


def register() -> None:
    ForkingPickler.register(Tensor, _reduce)
    _watch_exit()
    # A new process forgets its finalizers.
    util.register_after_fork(_pickling, _watch_exit)
