"""`copy_blocks`."""

import numpy as np
import pytest
from support import KIB, Stream, driver, need, noise

import peer_dlpack as pd

PLACES = ["pageable", "pinned", "cuda:0", pytest.param("cuda:1", marks=pytest.mark.simulator)]


def placed(array, place):
    tensor = pd.empty(
        array.shape, array.dtype, place if ":" in place else "cpu", pinned=place == "pinned"
    )
    pd.copyto(tensor, array)
    return tensor


def read(tensor):
    return np.asarray(pd.to(tensor, "cpu", copy=True))


def cache(blocks, size, seed):
    return noise(blocks * size, seed).reshape(blocks, size)


@pytest.mark.parametrize("to", PLACES)
@pytest.mark.parametrize("of", PLACES)
@pytest.mark.parametrize("size", [3, 2 * KIB, 32 * KIB])
def test_layers_share_their_indices(to, of, size):
    pd.warm_up(0)
    dsts, srcs = (
        [cache(n, size, seed + layer) for layer in range(3)] for n, seed in ((90, 0), (70, 9))
    )
    random = np.random.default_rng(0)
    dst_index, src_index = random.permutation(90)[:50], random.integers(70, size=50)
    layers = [placed(it, to) for it in dsts]
    pd.copy_blocks(layers, tuple(placed(it, of) for it in srcs), dst_index, src_index)
    for layer, dst, src in zip(layers, dsts, srcs, strict=True):
        dst[dst_index] = src[src_index]
        assert np.array_equal(read(layer), dst)


@pytest.mark.parametrize(
    "spell",
    [
        list,
        tuple,
        iter,
        lambda it: range(it[0], -1, -2),
        lambda it: [np.int32(index) for index in it],
        lambda it: np.array(it, np.uint8),
        lambda it: np.array(it[::-1], np.int16)[::-1],
        lambda it: need("torch").tensor(it),
        lambda it: list(need("torch").tensor(it)),
    ],
)
def test_indices_in_any_spelling(spell):
    dst, src = np.zeros((5, 2), np.int32), np.arange(10, dtype=np.int32).reshape(5, 2)
    pd.copy_blocks(dst, src, spell([4, 2, 0]), [0, 1, 3])
    assert dst.tolist() == [[6, 7], [0, 0], [2, 3], [0, 0], [0, 1]]
    pd.copy_blocks(dst, src, np.array([]), [])
    assert dst.sum() == 19


@pytest.mark.parametrize(
    ("dst_index", "src_index", "error", "words"),
    [
        ([0, 8], [0, 1], ValueError, r"dst_index\[1\] is 8"),
        ([0, 1], [0, 6], ValueError, "src has 6 blocks"),
        ([0, -1], [0, 1], ValueError, "-1, which is out of range"),
        ([0, 1], np.array([0, -2]), ValueError, "-2, which is out of range"),
        ([0, 1 << 70], [0, 1], ValueError, "out of range"),
        ([3, 1, 3], [0, 1, 2], ValueError, "3 more than once"),
        ([0, 1], [0], ValueError, "src_index has 1"),
        ([0.0], [0], TypeError, "integers, not float"),
        ([True], [0], TypeError, "integers, not bool"),
        (np.array([True]), [0], TypeError, "integers, not bool"),
        (np.zeros((1, 1), int), [0], ValueError, "one axis"),
        (0, 0, TypeError, "sequence"),
        ({1, 0}, [0, 1], TypeError, "not set"),
    ],
)
def test_bad_indices_write_nothing(dst_index, src_index, error, words):
    dsts = [placed(np.zeros((blocks, 4), np.uint8), "cuda:0") for blocks in (9, 8)]
    with pytest.raises(error, match=words):
        pd.copy_blocks(
            dsts, [np.ones((blocks, 4), np.uint8) for blocks in (9, 6)], dst_index, src_index
        )
    assert not any(read(it).any() for it in dsts)


def test_indices_with_a_pending_download_are_awaited_without_the_gil():
    pd.warm_up(0)
    dst, src, stream = np.zeros(3, np.int64), np.array([7, 8, 9]), Stream()
    index, on_gpu = placed(np.arange(3), "pinned"), placed(np.array([2, 1, 0]), "cuda:0")
    stream.delay()
    pd.copyto(index, on_gpu, stream=stream)
    pd.copy_blocks(dst, src, [0, 1, 2], index)
    assert dst.tolist() == [9, 8, 7]


def test_layers_that_do_not_match_write_nothing():
    dst, good = np.zeros((4, 4), np.uint8), np.ones((4, 4), np.uint8)
    for other, words in ((good[:, :3], "after the first axis"), (good.view(np.int8), "dtype")):
        with pytest.raises(ValueError, match=words):
            pd.copy_blocks([dst, dst.copy()], [good, other], [0], [0])
    with pytest.raises(ValueError, match="2 layers"):
        pd.copy_blocks([dst, dst], good, [0], [0])
    with pytest.raises(ValueError, match="each destination once"):
        pd.copy_blocks([dst, dst], [good, good], [0], [0])
    with pytest.raises(ValueError, match="no axis"):
        pd.copy_blocks(np.zeros(()), np.zeros(()), [0], [0])
    with pytest.raises(ValueError, match="checked on the host"):
        pd.copy_blocks(dst, good, pd.to(np.zeros(1, int), 0), [0])
    assert not dst.any()


@pytest.mark.parametrize(("size", "count"), [(2 * KIB, 2000), (32 * KIB, 600)])
@pytest.mark.parametrize("default", [False, True])
def test_calls_queue_behind_a_stalled_stream(size, count, default):
    pd.warm_up(0)
    data, stream = cache(count, size, 1), Stream(default=default)
    first, gpu, last = (
        placed(it, at) for it, at in ((data, "pinned"), (~data, "cuda:0"), (~data, "pinned"))
    )
    indices = np.random.default_rng(0).permutation(count)
    release = stream.stall()
    for part in np.split(indices, 20):
        pd.copy_blocks(gpu, first, part, count - 1 - part, stream=stream)
    pd.copy_blocks(last, gpu, count - 1 - indices, indices, stream=stream)
    driver().let_work_run()
    release()
    stream.synchronize()
    assert np.array_equal(np.asarray(last), data)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [5, 64, 1024])
@pytest.mark.parametrize("route", ["auto", "staged"])
def test_a_pytorch_cache_with_keys_and_values_outermost(size, route):
    from torch_support import assert_same_bytes, delay, torch

    gpu = torch.zeros(2, 300, 16, size, dtype=torch.bfloat16, device="cuda").transpose(0, 1)
    host = torch.zeros(200, 2, 16, size, dtype=torch.bfloat16).pin_memory()
    to, of = torch.randperm(200)[:150], torch.randperm(300)[:150]
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        delay()
        before = gpu.normal_().clone()
        pd.copy_blocks(host, gpu, to, of, stream=side)
        pd.copy_blocks(gpu, gpu, of, of.roll(1), route=route, stream=side)
        assert_same_bytes(gpu[of], before[of.roll(1)])
        pd.copy_blocks(gpu, host, of, to, stream=side)
        assert_same_bytes(gpu, before)
