"""Moves in `torch.cuda.graph`."""

import contextlib
import gc

import pytest
from support import KIB, MIB, eventually, isolated
from torch_support import assert_same_bytes, counting, delay, installed, random_bytes, torch

import peer_dlpack as pd
import peer_dlpack.torch as pdt
from peer_dlpack.torch._install import rerouted

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def capturing():
    gc.collect()
    pd.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph


def by_stream(dst, src):
    pd.copyto(dst, src, route="staged", stream=torch.cuda.current_stream())
    return dst


def installed_copy(dst, src):
    with installed():
        return rerouted(lambda: dst.copy_(src), "staged")


STAGED = {
    "copyto": lambda dst, src: pdt.copyto(dst, src, route="staged") or dst,
    "to": lambda _, src: pdt.to(src, "cuda", route="staged"),
    "to with a cast": lambda _, src: pdt.to(src, "cuda", torch.int64, route="staged").int(),
    "a stream": by_stream,
    "a result": lambda _, src: torch.from_dlpack(
        pd.to(src, 0, route="staged", stream=torch.cuda.current_stream())
    ),
    "installed": installed_copy,
}


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_staged_move_is_exact_on_each_of_1000_replays(name, is_transposed):
    x = random_bytes(5 * MIB).view(torch.int32).view(KIB, -1)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    src, start = x.T if is_transposed else x, x.clone()
    dst = torch.empty(src.shape, dtype=x.dtype, device="cuda")
    with counting() as moved, capturing() as graph:
        x += 1
        result = STAGED[name](dst, src)
        wrong += (result != src).sum()
    assert list(moved) == ["staged"]
    for _ in range(1000):
        graph.replay()
    assert int(wrong) == 0
    assert_same_bytes(x, start + 1000)
    assert_same_bytes(result, src)


def test_a_side_stream_follows_a_captured_move_and_a_later_move_follows_it():
    x, side = random_bytes(16 * MIB), torch.cuda.Stream()
    out = torch.empty_like(x)
    with capturing() as graph:
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        moved = pd.to(x, 0, route="staged", stream=main)
        with torch.cuda.stream(side):
            shared = torch.from_dlpack(moved)
            delay(0.01)
            shared += 1
            pd.copyto(pd.view(out), moved, stream=main)
        main.wait_stream(side)
    for _ in range(3):
        x += 5
        graph.replay()
        assert_same_bytes(out, x + 1)


def move_pinned_lists():
    # Nothing is warm: this process pins, allocates and loads its kernels during the capture.
    sizes = [4, 300, 4 * KIB, 2 * MIB] * 80
    inputs = [torch.zeros(it, pin_memory=True) for it in sizes[:20] + sizes[::4]]
    outputs = [torch.zeros(2 * len(it), pin_memory=True)[::2] for it in inputs]
    with capturing() as graph:
        there = pdt.to(inputs, "cuda")
        single = pdt.to(inputs[0], "cuda")
        pdt.copyto(outputs, pdt.to([it * 2 for it in there], "cuda", route="staged"))
    for value in (1, 2):
        for index, it in enumerate(inputs):
            it.fill_(value + index)
        graph.replay()
        torch.cuda.synchronize()
        assert all(bool((it == 2 * (value + index)).all()) for index, it in enumerate(outputs))
        assert bool((single == value).all())


def test_lists_move_from_and_to_pinned_memory_in_a_cold_process():
    isolated(move_pinned_lists)


def drop_tensors_under_a_graph():
    src, dst = random_bytes(64 * MIB), torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    expected = src.cpu()
    with capturing() as graph:
        pdt.copyto(dst, src, route="staged")
    held = torch.cuda.memory_allocated()
    del src
    pd.trim()
    torch.cuda.empty_cache()
    other = random_bytes(64 * MIB)
    graph.replay()
    del graph, other
    assert_same_bytes(dst, expected)
    eventually(lambda: torch.cuda.memory_allocated() <= held - 64 * MIB)


def test_a_graph_keeps_a_dropped_tensor_until_it_goes_itself():
    isolated(drop_tensors_under_a_graph)


def test_a_process_may_end_with_a_graph_alive():
    isolated(leave_a_graph)


def leave_a_graph():
    global kept
    x = random_bytes(MIB)
    with capturing() as kept:
        pdt.to(x, "cuda", route="staged")
    kept.replay()


def test_what_cannot_be_captured_is_refused_and_the_capture_stays_valid():
    x, host = torch.ones(MIB, device="cuda"), torch.ones(1)
    lazy = torch.ones(4, dtype=torch.cfloat, device="cuda").conj()
    refusals = [
        (lambda: pdt.to(x, "cpu"), "pinned"),
        (lambda: pdt.to(x[:1], "cpu"), "pinned"),
        (lambda: pdt.to(host, "cuda"), "pinned"),
        (lambda: pdt.to([host.clone() for _ in range(999)], "cuda"), "pinned"),
        (lambda: pd.to(x, "cpu"), "pass that stream"),
        (lambda: rerouted(lambda: torch.empty_like(lazy).copy_(lazy), "staged"), "resolve"),
    ]
    with capturing() as graph:
        doubled = torch.from_dlpack(pd.view(x)) * 2
        for move, remedy in refusals:
            with pytest.raises(RuntimeError, match=f"being captured.*{remedy}"):
                move()
    x.fill_(4)
    graph.replay()
    assert bool((doubled == 8).all())


@pytest.mark.two_gpus
def test_two_gpus_are_exact_in_one_graph_whatever_their_link():
    x, side = random_bytes(24 * MIB, "cuda:0"), torch.cuda.Stream("cuda:1")
    there, back = torch.empty_like(x, device="cuda:1"), torch.empty_like(x)
    with installed(), capturing() as graph:
        main = torch.cuda.current_stream()
        with pytest.raises(RuntimeError, match="has waited for the captured one"):
            pdt.copyto(there, x)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            pdt.copyto(there, x)
            back.copy_(there.add_(1))
        main.wait_stream(side)
    for _ in range(3):
        x += 1
        graph.replay()
        assert_same_bytes(back, x + 1)
