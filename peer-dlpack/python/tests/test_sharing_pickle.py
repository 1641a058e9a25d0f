"""Shared tensors in `multiprocessing`'s queues, pipes and arguments."""

import gc
import io
import multiprocessing
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from producers import values
from sharing_support import DEVICES, limit_descriptors
from support import eventually, isolated, noise

import peer_dlpack as pd

SPAWN = multiprocessing.get_context("spawn")


def double(tensors):
    for tensor in tensors.values():
        pd.copyto(tensor, values(tensor) * 2)
    return pd.share(pd.to(np.arange(3), tensors["a"].device))


def pass_every_way(device, method):
    context = multiprocessing.get_context(method)
    tensors = {name: pd.share(pd.to(np.full(5, ord(name)), device)) for name in "ab"}
    process = context.Process(target=double, args=(tensors,))
    process.start()
    process.join()
    with ProcessPoolExecutor(1, context) as pool:
        result = pool.submit(double, tensors).result()
    assert (result.device, values(result).tolist()) == (device, [0, 1, 2])
    assert [values(it)[4] for it in tensors.values()] == [4 * ord("a"), 4 * ord("b")]


@pytest.mark.parametrize(
    ("device", "method"),
    [("cpu", "fork"), ("cpu", "forkserver"), *((it, "spawn") for it in DEVICES)],
)
def test_arguments_and_results(device, method):
    isolated(pass_every_way, device, method)


def last_elements(inbox, outbox):
    limit_descriptors(256)
    outbox.put([int(values(it)[-1]) for it in inbox.get()])


def queue_a_long_list(device):
    limit_descriptors(256)
    inbox, outbox = SPAWN.Queue(), SPAWN.Queue()
    process = SPAWN.Process(target=last_elements, args=(inbox, outbox))
    process.start()
    inbox.put(pd.share(pd.to_many([np.full(3, it) for it in range(2000)], device)))
    assert outbox.get(timeout=50) == list(range(2000))
    process.join()


@pytest.mark.parametrize("device", DEVICES)
def test_2000_tensors_in_a_queue_under_a_limit_of_256_descriptors(device):
    isolated(queue_a_long_list, device)


def load_out_of_order():
    tensors = [pd.share(np.full(2, it)) for it in range(4)]
    watched, stream = weakref.ref(tensors[0]), io.BytesIO()
    # This pickler outlives its pickle.
    pickler = ForkingPickler(stream)
    pickler.dump(tensors[:2])
    later = ForkingPickler.dumps([tensors[2], tensors[3], tensors[2]])
    del tensors
    third, fourth, again = pickle.loads(later)
    assert third is again
    first, second = pickle.loads(stream.getvalue())
    assert [values(it)[1] for it in (first, second, third, fourth)] == [0, 1, 2, 3]
    del pickler
    assert eventually(lambda: gc.collect() >= 0 and watched() is None)


def test_each_pickle_holds_its_own_tensors_until_it_is_loaded():
    isolated(load_out_of_order)


class Nested:
    def __init__(self, tensors):
        self.tensors = tensors

    def __reduce__(self):
        return pickle.loads, (bytes(ForkingPickler.dumps(self.tensors)),)


def nest_pickles():
    a, b, c, d = (pd.share(np.full(1, it)) for it in range(4))
    first, inner, last = pickle.loads(ForkingPickler.dumps([a, Nested([b, c]), d]))
    assert [values(it).item() for it in (first, *inner, last)] == [0, 1, 2, 3]


def test_a_pickle_within_a_pickle():
    isolated(nest_pickles)


def put_and_exit(queue):
    queue.put(pd.share(noise(3)))


def print_sum(tensor):
    print(values(tensor).sum())


def outlast_the_senders_work(method):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    context.Process(target=put_and_exit, args=(queue,)).start()
    assert np.array_equal(values(queue.get(timeout=30)), noise(3))
    with context.Pool(1, maxtasksperchild=1) as pool:
        assert np.array_equal(values(pool.apply_async(shared_noise).get(30)), noise(3))
    context.Process(target=print_sum, args=(pd.share(np.arange(5)),)).start()


def shared_noise():
    return pd.share(noise(3))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_that_exits_lets_its_pickles_be_fetched(method):
    assert isolated(outlast_the_senders_work, method) == "10\n"


def pickle_and_exit(connection):
    connection.send(pd.share(noise(3)))


def test_what_cannot_be_pickled_or_fetched_says_why():
    with pytest.raises(TypeError, match=r"peer_dlpack\.share"):
        ForkingPickler.dumps(pd.view(noise(3)))
    with pytest.raises(TypeError):
        pickle.dumps(pd.share(noise(3)))
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=pickle_and_exit, args=(theirs,))
    process.start()
    process.join()
    with pytest.raises(ConnectionError, match="live until"):
        ours.recv()
