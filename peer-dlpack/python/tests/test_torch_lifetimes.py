"""PyTorch's tensors go back to its allocator as soon as is safe, and no sooner."""

import gc
import threading
import time
import warnings

import pytest
from support import GIB, KIB, MIB, isolated, need
from torch_support import delay, torch

import peer_dlpack as pd

pytestmark = pytest.mark.gpu

COPIES = {
    "copy_": lambda dst, src: dst.copy_(src),
    "copyto": lambda dst, src: pd.torch.copyto(dst, src),
    "staged": lambda dst, src: pd.torch.to(src, "cuda", route="staged"),
    "dlpack": lambda dst, src: pd.copyto(dst, src, stream=torch.cuda.current_stream()),
}


def peak_of(copy):
    matrix = torch.randn(4096, 4096, device="cuda")
    dst = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    for value in range(80):
        matrix @ matrix
        copy(dst, torch.full_like(dst, value))
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("name", ["copyto", "staged", "dlpack"])
def test_fresh_sources_do_not_pile_up(name):
    assert peak_of(COPIES[name]) <= peak_of(COPIES["copy_"]) + 256 * MIB


@pytest.mark.parametrize("name", ["copyto", "dlpack"])
@pytest.mark.parametrize("maker", ["torch", "cupy"])
def test_a_source_of_another_stream_is_not_reused_under_its_move(name, maker):
    cupy, side = need("cupy"), torch.cuda.Stream()

    def full(value):
        if maker == "cupy":
            return torch.from_dlpack(cupy.full(8 * MIB, value, cupy.uint8))
        return torch.full((8 * MIB,), value, dtype=torch.uint8, device="cuda")

    dst, src = full(0), full(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay(0.2)
        COPIES[name](dst, src)
    del src
    newer = [full(2) for _ in range(4)]
    torch.cuda.synchronize()
    assert bool((dst == 1).all()) and bool((newer[0] == 2).all())


def outlive_an_external_stream():
    cupy = need("cupy")
    theirs = cupy.cuda.Stream(non_blocking=True)
    dst, src = torch.zeros(KIB, device="cuda"), torch.ones(KIB, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
        pd.torch.copyto(dst, src)
    pd.synchronize()
    del theirs
    assert bool((dst == 1).all())
    del dst, src
    torch.cuda.empty_cache()


def test_a_tensor_may_outlive_the_external_stream_that_moved_it():
    isolated(outlive_an_external_stream)


@pytest.mark.parametrize("batched", [False, True])
def test_held_sources_go_by_the_next_call_while_python_is_busy(batched):
    side = torch.cuda.Stream()
    gc.collect()
    pd.synchronize()
    before = torch.cuda.memory_allocated()
    sources = [torch.ones(64 * KIB, device="cuda") for _ in range(1000)]
    with torch.cuda.stream(side):
        delay(0.1)
    for part in [sources] if batched else zip(sources):
        pd.to_many(part, 0, stream=side, copy=True)
    del sources, part
    side.synchronize()
    deadline = time.monotonic() + 0.1
    while time.monotonic() < deadline:
        pass
    pd.to(torch.ones(1), "cpu")
    assert torch.cuda.memory_allocated() == before


def test_exported_results_do_not_pile_up_beside_a_long_kernel():
    x, busy = torch.ones(64 * MIB, device="cuda"), torch.cuda.Stream()
    pd.trim()
    before = torch.cuda.mem_get_info()[0]
    with torch.cuda.stream(busy):
        delay(1.5)
    for _ in range(64):
        result = torch.from_dlpack(pd.to(x, 0, copy=True))
        assert before - torch.cuda.mem_get_info()[0] <= GIB
    assert bool((result == 1).all())


def stage_beside_a_capture():
    dst, src = torch.zeros(8 * MIB, device="cuda"), torch.ones(8 * MIB, device="cuda")
    x, side, graph = torch.ones(KIB, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def stage():
        with torch.cuda.stream(side):
            for _ in range(20):
                pd.torch.copyto(dst, src, route="staged")

    with torch.cuda.graph(graph):
        thread = threading.Thread(target=stage)
        thread.start()
        thread.join()
        doubled = x * 2
    graph.replay()
    torch.cuda.synchronize()
    assert bool((doubled == 2).all()) and torch.equal(dst, src)


def test_a_staged_copy_leaves_another_threads_capture_valid():
    isolated(stage_beside_a_capture)


@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("kind", ["conjugate", "negative", "named", "lazy clone"])
def test_tensors_that_the_allocator_cannot_be_told_of_are_held(kind):
    make = {
        "conjugate": torch.Tensor.conj,
        "negative": torch._neg_view,
        "named": lambda it: it.rename("n"),
        "lazy clone": torch.Tensor._lazy_clone,
    }[kind]

    def full(value):
        return make(torch.full((MIB,), value, dtype=torch.complex64, device="cuda"))

    dst, src = torch.zeros(MIB, dtype=torch.complex64, device="cuda"), full(1 + 2j)
    expected = full(1 + 2j).rename(None).clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(0.2)
        pd.torch.copyto(dst, src)
    del src
    newer = [full(7) for _ in range(4)]
    torch.cuda.synchronize()
    assert torch.equal(dst, expected), newer


def copy_with_warnings_as_errors():
    warnings.simplefilter("error")
    assert peak_of(COPIES["copyto"]) <= GIB


def test_the_drivers_allocator_is_told_without_a_warning():
    isolated(copy_with_warnings_as_errors, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
