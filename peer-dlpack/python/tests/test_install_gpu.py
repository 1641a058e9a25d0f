"""Installed on a GPU: streams, host waits, threads, graphs, compilers, training and exit."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KIB, MIB, Stream, isolated, run_python
from torch_support import assert_same_bytes, counting, delay, installed, random_bytes, torch

import peer_dlpack as pd

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(("here", "there"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (torch.float32, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.float64, torch.float32),
        (torch.float16, torch.float32),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.uint8, torch.float32),
        (torch.int64, torch.int32),
    ],
)
def test_the_narrower_type_crosses_the_link(old, new, here, there, non_blocking):
    src = (torch.rand(2 * MIB, device=here) * 100).to(old)
    with installed(), counting() as moved:
        torch.empty_like(src, dtype=new, device=there).copy_(src, non_blocking)
    assert sum(moved.values()) == 2 * MIB * min(old.itemsize, new.itemsize)


def test_a_repeated_source_crosses_once():
    src = torch.randn(MIB)
    with installed(), counting() as moved:
        assert torch.equal(src.expand(8, -1).cuda(), torch.empty(8, MIB, device="cuda").copy_(src))
    assert moved == {"upload": 2 * src.nbytes}


def cast_a_narrow_integer():
    with installed(), pytest.raises(NotImplementedError):
        torch.zeros(2 * MIB, dtype=torch.uint8).view(torch.uint4).to("cuda", torch.float)
    torch.cuda.synchronize()


def test_a_cast_that_pytorch_lacks_is_not_tried_on_the_gpu():
    isolated(cast_a_narrow_integer)


def test_a_copy_within_a_device_is_never_rerouted(monkeypatch):
    monkeypatch.setenv("PEER_DLPACK_ROUTE", "staged")
    with installed(), counting() as moved:
        for x in (torch.ones(MIB), torch.ones(MIB, device="cuda")):
            assert torch.equal(x.clone().half().to(x.device, torch.float), x)
    assert not moved


def test_copies_follow_the_current_stream_and_their_sources_may_change():
    expected = random_bytes(24 * MIB)
    host = expected.cpu()
    torch.cuda.synchronize()
    with installed(), torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(expected)
        delay()
        assert torch.equal(late.copy_(expected).cpu(), host)
        delay()
        late.zero_().copy_(host, non_blocking=True)
        host.zero_()
        assert torch.equal(late, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.int32, torch.float64])
def test_a_blocking_upload_is_over_on_return(dtype):
    src, dst = torch.ones(2048, 2048, dtype=dtype), torch.empty(2048, 2048, device="cuda").T
    with installed(), torch.cuda.stream(torch.cuda.Stream()):
        delay()
        dst.copy_(src)
        assert torch.cuda.current_stream().query()


def stalled():
    """A stream of PyTorch that is held back, and what releases it."""
    stream = Stream()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)), stream.stall()


def test_no_host_wait_where_stock_has_none():
    sources = [torch.full((MIB,), value, dtype=torch.uint8) for value in (1, 2)]
    sources += [torch.full((MIB,), 3, dtype=torch.uint8).pin_memory()] * 40
    dsts = [torch.empty(MIB, dtype=torch.uint8, device="cuda") for _ in sources]
    current, release = stalled()
    with installed(), counting() as moved, current:
        for dst, src in zip(dsts, sources, strict=True):
            dst.copy_(src, non_blocking=True)
        back = dsts[0].to("cpu", non_blocking=True)
    release()
    torch.cuda.synchronize()
    assert moved == {"upload": 2 * MIB} and torch.equal(back, sources[0])
    assert torch.equal(torch.stack(dsts).cpu(), torch.stack(sources))


def test_a_pinned_block_is_not_reused_under_its_copy():
    dst = torch.zeros(4 * MIB, device="cuda")
    with installed():
        delay(0.2)
        dst.copy_(torch.ones(4 * MIB, pin_memory=True), non_blocking=True)
        litter = torch.zeros(4 * MIB, pin_memory=True)
    assert bool((dst == 1).all()) and not litter.any()


@pytest.mark.parametrize("count", [KIB, 512 * KIB, 8 * MIB])
def test_a_copy_that_waits_lets_other_threads_run(count):
    src = random_bytes(count)
    torch.cuda.synchronize()
    current, release = stalled()
    with ThreadPoolExecutor(1) as pool, installed(), current:
        started = threading.Event()
        # Python hands the GIL over only at a wait, so the copy has begun by then.
        released = pool.submit(lambda: started.wait() and release())
        started.set()
        result = src.cpu()
    released.result()
    assert_same_bytes(result, src)


def test_many_threads():
    def round_trips(seed):
        host = torch.randn((seed + 1) * MIB // 2 + seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(
                torch.equal(host.to("cuda", non_blocking=True).cpu(), host) for _ in range(20)
            )

    with installed(), counting() as moved, ThreadPoolExecutor(12) as pool:
        assert all(pool.map(round_trips, range(12)))
    assert moved["upload"] == moved["download"] > 0


def use_cublas_on_a_new_thread():
    warnings.simplefilter("error")
    host = torch.ones(1024, 1024)
    assert (host.cuda() @ host.cuda())[0, 0] == 1024
    with installed(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (x := host.cuda()) @ x).result()[0, 0] == 1024


def test_a_thread_has_a_context_after_a_copy():
    isolated(use_cublas_on_a_new_thread)


def test_the_sync_debug_mode_sees_blocking_copies():
    host = torch.ones(MIB)
    with warnings.catch_warnings(), installed():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            with pytest.raises(RuntimeError, match="synchronizing"):
                host.cuda()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_overrides_see_only_the_callers_operations():
    class Record(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    seen = []
    unit = torch.jit.CompilationUnit("def f(a, b):\n    return a.copy_(b)\n")
    dst, src = torch.zeros(MIB, device="cuda"), torch.ones(MIB, dtype=torch.half)
    with installed(), counting() as moved, Record():
        unit.f(dst, src)
    assert moved and not seen


def cast_on_a_full_gpu():
    src, dst = torch.ones(64 * MIB, dtype=torch.half), torch.empty(64 * MIB, device="cuda")
    torch.cuda.set_per_process_memory_fraction(300 * MIB / torch.cuda.mem_get_info()[1])
    with installed():
        assert torch.equal(dst.copy_(src).to("cpu", torch.half), src)


def test_a_cast_needs_no_more_gpu_memory_than_in_stock():
    isolated(cast_on_a_full_gpu)


def capture_and_replay():
    pinned, x = torch.zeros(MIB, pin_memory=True), torch.zeros(MIB, device="cuda")
    out, graph = torch.zeros(MIB, dtype=torch.half, pin_memory=True), torch.cuda.CUDAGraph()
    # The graph follows a move of ours that may still be pending.
    weight = torch.arange(float(MIB)).to("cuda", non_blocking=True)
    with torch.cuda.graph(graph):
        out.copy_(x.copy_(pinned, non_blocking=True).clone() * weight / MIB, non_blocking=True)
    results = []
    for value in (2, 3):
        pinned.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        results.append(out.clone())
    return results


def train():
    # PyTorch aborts a forked worker that collects CUDA objects which earlier tests left in cycles.
    gc.collect()
    data = torch.utils.data.TensorDataset(torch.randn(1024, 2048), torch.randn(1024, 512))
    loader = torch.utils.data.DataLoader(data, batch_size=256, shuffle=True, num_workers=2)
    first, second = torch.nn.Linear(2048, 1024).cuda(), torch.nn.Linear(1024, 512)
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(parameters)
    for _ in range(2):
        for x, y in loader:
            with torch.autograd.graph.save_on_cpu():
                hidden = first(x.to("cuda", non_blocking=True)).relu()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(second(hidden.cpu()), y).backward()
            optimizer.step()
    return [it.detach().cpu() for it in parameters]


def run_compiled():
    def function(x):
        y = model(x.cuda()).relu().cpu()
        torch._dynamo.graph_break()
        return y.cuda() * 2

    torch.compiler.reset()
    model, x = torch.nn.Linear(1024, 1024).cuda(), torch.randn(1024, 1024, requires_grad=True)
    result = torch.compile(function)(x)
    result.sum().backward()
    return [result, x.grad, model.weight.grad]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", [capture_and_replay, train, run_compiled])
def test_a_program_gives_the_same_results(program):
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with installed(), counting() as moved:
        actual = program()
    assert "upload" in moved
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bytes(ours, theirs)


def test_exit_with_copies_pending_and_in_handlers():
    output = run_python(
        "import atexit\n"
        "atexit.register(lambda: print(int(host.cuda().sum())))\n"
        "import torch, peer_dlpack.torch as pdt\n"
        "pdt.install()\n"
        "host = torch.ones(1 << 20)\n"
        "class Late:\n"
        "    def __del__(self, host=host): print(int(host.cuda().cpu().sum()))\n"
        "late = Late()\n"
        "atexit.register(lambda: print(int(host.cuda().sum())))\n"
        "torch.cuda._sleep(1 << 28)\n"
        "pending = host.to('cuda', non_blocking=True)"
    )
    assert output.split() == [str(MIB)] * 3


@pytest.mark.two_gpus
def test_two_gpus_are_exact_whatever_their_link():
    src = random_bytes(24 * MIB, "cuda:0").view(4096, -1)
    with installed():
        for view in (src, src.T, src[:, ::3], src[0, :3]):
            there = view.to("cuda:1")
            assert torch.equal(there.cpu(), view.cpu())
            assert torch.equal(there.to("cuda:0", torch.half).cpu(), view.cpu().half())
    assert {(it.src, it.dst) for it in pd.verdicts()} >= {("cuda:0", "cuda:1")}
