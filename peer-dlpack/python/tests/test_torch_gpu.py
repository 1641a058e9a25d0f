"""PyTorch on a real GPU: sizes, streams, allocators, graphs and models."""

import gc
import time

import pytest
from support import GIB, KIB, MIB, isolated, need
from torch_support import assert_same_bytes, delay, random_bytes, torch

import peer_dlpack as pd

pytestmark = pytest.mark.gpu

SIZES = [1, 3, 4 * KIB + 1, MIB - 1, MIB]
SIZES += [chunks * 4 * MIB + extra for chunks in (1, 2, 4, 8, 33) for extra in (-1, 0, 1)]


def round_trip(original):
    host = pd.torch.to([original], "cpu")[0]
    # PyTorch takes a second for each GiB of a download, and far less for an upload.
    assert torch.equal(host.cuda(), original), "the download is wrong"
    assert torch.equal(pd.torch.to([host], "cuda")[0], original), "the upload is wrong"
    staged = pd.torch.to(original, "cuda", route="staged")
    assert staged.data_ptr() != original.data_ptr()
    assert torch.equal(staged, original), "the staged copy is wrong"


@pytest.mark.parametrize("count", [*SIZES, 4 * GIB + 1])
def test_sizes(count):
    round_trip(random_bytes(count))
    assert pd.pinned_bytes() <= 128 * MIB


@pytest.mark.parametrize("device", ["cuda", " CUDA:0 ", 0, (2, 0), torch.device("cuda")], ids=repr)
@pytest.mark.parametrize("count", [1, 2 * MIB])
def test_one_tensor_each_way(device, count):
    host = random_bytes(count, "cpu")
    there = pd.torch.to(host, device)
    assert there.device == torch.device("cuda:0") and pd.torch.to(there, device) is there
    assert_same_bytes(pd.torch.to(there, "cpu"), host)


def test_results_come_from_pytorchs_allocator_one_by_one():
    sources = [random_bytes(16 * KIB, "cpu") for _ in range(200)]
    gc.collect()
    pd.synchronize()
    before = torch.cuda.memory_allocated()
    results = pd.torch.to(sources, "cuda")
    assert torch.equal(torch.stack(results).cpu(), torch.stack(sources))
    assert torch.cuda.memory_allocated() - before == 200 * 16 * KIB
    assert results.pop().untyped_storage().resizable()
    assert torch.cuda.memory_allocated() - before == 199 * 16 * KIB


def test_a_pinned_source_may_change_once_the_call_returns():
    pinned = torch.full((8 * MIB,), 7, dtype=torch.uint8).pin_memory()
    delay()
    there = pd.torch.to(pinned, "cuda")
    pinned.zero_()
    assert bool((there == 7).all())


MOVES = {
    "torch, download": lambda x, _: pd.torch.to(x, "cpu"),
    "torch, staged": lambda x, _: pd.torch.to(x, "cuda", route="staged"),
    "download": lambda x, _: pd.to(x, "cpu"),
    "view": lambda x, _: pd.to(pd.view(x), "cpu"),
    "staged, other stream": lambda x, other: pd.to(x, 0, route="staged", stream=other),
    "local, other stream": lambda x, other: pd.to(x, 0, copy=True, stream=other),
}


def written_late_and_reused():
    side, other, expected = torch.cuda.Stream(), torch.cuda.Stream(), random_bytes(24 * MIB)
    torch.cuda.synchronize()
    for name, move in MOVES.items():
        with torch.cuda.stream(other):
            delay(0.06)
        with torch.cuda.stream(side):
            source = torch.zeros_like(expected)
            delay(0.03)
            source.copy_(expected)
            result = move(source, other)
            del source
            litter = [torch.zeros_like(expected) for _ in range(3)]
            result = result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)
            assert torch.equal(result.cuda(), expected), name
        del litter
        torch.cuda.synchronize()


def test_a_source_written_late_then_deleted_and_its_block_reused():
    written_late_and_reused()


def under_another_allocator():
    written_late_and_reused()
    round_trip(random_bytes(70 * MIB + 1))
    matrix = torch.randn(2999, 2999)
    assert torch.equal(pd.torch.to(matrix.cuda()[:, ::3], "cpu"), matrix[:, ::3])


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(setting):
    isolated(under_another_allocator, PYTORCH_CUDA_ALLOC_CONF=setting)


def test_a_new_destination_waits_for_its_blocks_last_user():
    expected = random_bytes(24 * MIB, "cpu")
    torch.cuda.synchronize()
    earlier = torch.empty(24 * MIB, dtype=torch.uint8, device="cuda")
    delay()
    earlier.zero_()
    del earlier
    assert_same_bytes(pd.torch.to(expected, "cuda"), expected)


def test_a_stalled_stream_does_not_stall_pytorchs_own():
    source, stalled = random_bytes(24 * MIB), torch.cuda.Stream()
    pd.to(source, 0, route="staged")
    with torch.cuda.stream(stalled):
        delay(0.5)
    result = pd.to(source, 0, route="staged", stream=stalled)
    torch.cuda.current_stream().synchronize()
    assert not stalled.query()
    assert_same_bytes(torch.from_dlpack(result), source)


def test_results_that_go_during_a_capture_leave_it_valid():
    x, graph = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph()
    results = [pd.to(x, "cuda", copy=True) for _ in range(3)]
    results[0] = torch.from_dlpack(results[0])
    assert bool((torch.from_dlpack(results[1]) == 1).all())
    gc.collect()
    pd.synchronize()
    with torch.cuda.graph(graph):
        results.clear()
        time.sleep(0.1)
        doubled = x * 2
    graph.replay()
    assert bool((doubled == 2).all())


def test_a_capture_may_follow_a_drop_at_once():
    x = torch.ones(MIB, device="cuda")
    gc.collect()
    pd.synchronize()
    for _ in range(20):
        graph, result = torch.cuda.CUDAGraph(), torch.from_dlpack(pd.to(x, "cuda", copy=True))
        del result
        with torch.cuda.graph(graph):
            time.sleep(0.005)
            doubled = x * 2
        graph.replay()
        assert bool((doubled == 2).all())


def test_a_transformer_gives_the_same_logits():
    transformers = need("transformers")
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=3,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.randint(4096, (2, 16), device="cuda")
    with torch.no_grad():
        expected = model.cuda()(tokens).logits
        model.cpu()
        for _ in range(2):
            assert torch.equal(pd.torch.to(model, "cuda")(tokens).logits, expected)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            pd.torch.to(model, "cpu")
            assert not any(it.is_cuda for it in [*model.parameters(), *model.buffers()])


def test_our_tensors_pass_through_nccl_with_no_copy(tmp_path):
    dist, expected = torch.distributed, torch.arange(1024.0)
    ours, gathered = pd.to(expected, 0), pd.to(torch.zeros(1024), 0)
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        sent, received = torch.from_dlpack(ours), torch.from_dlpack(gathered)
        assert (sent.data_ptr(), received.data_ptr()) == (ours.data_ptr(), gathered.data_ptr())
        dist.all_gather_into_tensor(received, sent)
        assert torch.equal(torch.from_dlpack(pd.to(gathered, "cpu")), expected)
    finally:
        dist.destroy_process_group()


def use_the_pool():
    pool = pd.torch.mem_pool("cuda")
    assert pd.torch.mem_pool(0) is pool
    with pytest.raises(ValueError, match="GPU"):
        pd.torch.mem_pool(0, peers=[99])
    host = random_bytes(30 * MIB, "cpu")
    for _ in range(2):
        with torch.cuda.use_mem_pool(pool):
            inside = pd.torch.to(host, "cuda")
        segments = [(it["address"], it["total_size"]) for it in pool.snapshot()]
        assert any(0 <= inside.data_ptr() - start < size for start, size in segments)
        assert_same_bytes(pd.torch.to(inside, 0, route="staged"), host)
        torch.cuda.empty_cache()
    torch.still_alive_at_exit = inside


def test_a_script_that_uses_the_pool_exits_cleanly():
    isolated(use_the_pool)


@pytest.mark.two_gpus
@pytest.mark.parametrize("route", ["auto", "staged"])
def test_two_gpus(route):
    source = random_bytes(70 * MIB + 1, "cuda:1")
    there = pd.torch.to(source, "cuda:0", route=route)
    assert_same_bytes(there.cpu(), source.cpu())
    assert_same_bytes(pd.torch.to(there, "cuda:1", route=route).cpu(), source.cpu())
    view = pd.view(source)
    assert (view.data_ptr(), view.device) == (source.data_ptr(), "cuda:1")
    assert pd.torch.on_device(lambda _: torch.cuda.current_device(), 1)(there) == 1
    assert torch.cuda.current_device() == 0


@pytest.mark.two_gpus
def test_two_gpus_share_a_pool_or_say_why_not():
    if not torch.cuda.can_device_access_peer(1, 0):
        with pytest.raises(RuntimeError, match="1"):
            pd.torch.mem_pool(0, peers=[1])
    else:
        with torch.cuda.use_mem_pool(pd.torch.mem_pool(0, peers=[1])):
            shared = random_bytes(MIB, "cuda:0")
        assert_same_bytes(pd.torch.to(shared, 1).cpu(), shared.cpu())
