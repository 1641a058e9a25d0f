"""`offload`. On the host as the device, the same code runs with no GPU and no streams."""

import copy
import gc
import io
import mmap
import re
import sys
import threading

import pytest
from support import KIB, MIB
from torch_support import DEVICES, Wrapper, assert_same_bytes, counting, delay, torch

import peer_dlpack.torch as pdt
from peer_dlpack.torch._offload import set_up
from peer_dlpack.torch._streamed import Streamed

nn, F = torch.nn, torch.nn.functional
WIDTH = 128
LAYER = WIDTH * (WIDTH + 1) * 4
on_each_device = pytest.mark.parametrize("device", DEVICES)


def offload(module, device, budget=None, *, pin_limit=None):
    return set_up(module, torch.device(device), torch.device("cpu"), budget, pin_limit)


def least_budget(module, device):
    with pytest.raises(ValueError, match="budget is too small") as error:
        offload(module, device, 0)
    return int(re.search(r"least that works is (\d+) bytes", str(error.value))[1])


def stack(count=12):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def twins(module, device):
    """The module, a resident copy, and an input for both."""
    return module, copy.deepcopy(module).to(device), torch.randn(4, 3, WIDTH, device=device)


def streamed(module):
    return [it for it in module.parameters() if isinstance(it, Streamed)]


def snapshot(module):
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return [(name, id(it), type(it), it.device, it.data_ptr(), vars(it)) for name, it in tensors]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(300, WIDTH), nn.Linear(WIDTH, 300, bias=False)
        self.head.weight = self.embed.weight
        self.layers, self.never_called = stack(8), nn.Linear(WIDTH, WIDTH)
        self.transposed = nn.Parameter(self.layers[0].weight.data.t())
        self.rows = nn.Parameter(self.layers[1].weight.data[5:9])
        self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 11 for _ in range(6))
        self.aliases = [self.layers[2].weight]
        self.register_buffer("table", torch.randn(300, WIDTH))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)
        self.register_buffer("nothing", torch.empty(0))
        self.register_buffer("sparse", torch.eye(WIDTH).to_sparse())

    def forward(self, ids, order):
        view = self.layers[3].weight[:, :].t()
        x = self.embed(ids) + self.table[: len(ids)] * self.scale
        for index in order:
            x = self.layers[index](x).tanh()
        x = F.linear(x, self.never_called.weight, self.never_called.bias) @ self.transposed
        for weight in (*self.listed, self.aliases[0]):
            x = x @ F.dropout(weight, training=False).type_as(x)
        x = x + self.rows.sum(0) + torch.sparse.mm(self.sparse, x.t()).t()
        return self.head(x @ view)


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("budget", ["least", None, 12 * LAYER])
@pytest.mark.parametrize("pin_limit", [None, 5 * LAYER])
def test_any_order_of_use_gives_the_resident_result(device, mode, budget, pin_limit):
    module = Awkward()
    resident, before = copy.deepcopy(module).to(device), snapshot(module.layers)
    budget = least_budget(module, device) if budget == "least" else budget
    with mode():
        handle = offload(module, device, budget, pin_limit=pin_limit)
    assert streamed(module) and module.head.weight is module.embed.weight
    assert all(isinstance(it, nn.Parameter) for it in module.parameters())
    assert {it.device for it in module.parameters()} == {torch.device(device)}
    ids = torch.arange(7, device=device)
    for order in [range(8)] * 3 + [[7, 0, 0, 3, 0], [], range(7, -1, -1), [1, 2] * 5, range(8)]:
        with mode():
            assert_same_bytes(module(ids, order), resident(ids, order))
    handle.remove()
    handle.remove()
    assert snapshot(module.layers) == before and not streamed(module)
    assert module.rows.data_ptr() == module.layers[1].weight[5].data_ptr()


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_fused_modules_run_as_they_do_resident_at_the_least_budget(device, mode):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True)
    for module in (
        nn.TransformerEncoder(layer, 4, enable_nested_tensor=False),
        nn.Sequential(*stack(3), nn.LSTM(WIDTH, 16, 2)),
        nn.Sequential(nn.Conv1d(3, 64, 3), nn.BatchNorm1d(64), nn.Conv1d(64, 64, 3), nn.PReLU()),
        stack(),
    ):
        module, resident, x = twins(module.eval(), device)
        offload(module, device, least_budget(module, device), pin_limit=0)
        with mode():
            torch.testing.assert_close(module(x), resident(x), rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_with_gaps_takes_the_resident_kernel(device, mode):
    module, resident, x = twins(stack(), device)
    offload(module, device)
    with mode():
        assert_same_bytes(module(x.transpose(0, 1)), resident(x.transpose(0, 1)))


@on_each_device
def test_what_fits_stays_and_the_rest_crosses_once_a_pass(device):
    for budget, most in ((None, 12), (8 * LAYER, 8), (12 * LAYER, 0)):
        module, resident, x = twins(stack(), device)
        offload(module, device, budget)
        expected = sum(it.nbytes for it in streamed(module))
        with torch.no_grad():
            module(x), module(x)
            with counting() as moved:
                results = [module(x) for _ in range(5)]
            assert_same_bytes(results[-1], resident(x))
        # The helper thread may be a few loads behind at either end.
        assert abs(sum(moved.values()) - 5 * expected) <= 3 * LAYER
        assert (most - 1) * LAYER <= expected <= most * LAYER


@on_each_device
def test_a_small_budget_names_the_least_that_works(device):
    module = stack()
    before, least = snapshot(module), least_budget(module, device)
    with pytest.raises(ValueError, match=f"{least} bytes"):
        offload(module, device, least - 1)
    assert least == LAYER and snapshot(module) == before


@on_each_device
def test_an_operation_on_more_weights_than_the_ring_holds(device):
    module, resident, _ = twins(stack(), device)
    expected = torch.cat([it.weight for it in resident])
    for budget, pin_limit in ((None, 0), (3 * LAYER, None), (3 * LAYER, 0)):
        handle = offload(module, device, budget, pin_limit=pin_limit)
        if budget and (pin_limit == 0 or device == "cpu"):
            with pytest.raises(RuntimeError, match="one operation needs"):
                torch.cat([it.weight for it in module])
        else:
            assert_same_bytes(torch.cat([it.weight for it in module]), expected)
        assert_same_bytes(module[3].weight.clone(), resident[3].weight)
        handle.remove()


@on_each_device
@pytest.mark.parametrize("pin_limit", [None, 0])
def test_training_is_right_and_remove_keeps_its_results(device, pin_limit):
    module = nn.Sequential(*stack(6), nn.BatchNorm1d(3), *stack(2))
    module, resident, x = twins(module, device)
    optimizers = [torch.optim.Adam(it.parameters(), foreach=False) for it in (module, resident)]
    seen = []
    module[0].weight.register_hook(seen.append)
    handle = offload(module, device, 5 * LAYER, pin_limit=pin_limit)
    for _ in range(3):
        for model, optimizer in zip((module, resident), optimizers, strict=True):
            optimizer.zero_grad()
            model(x).tanh().sum().backward()
            optimizer.step()
    assert_same_bytes(module(x), resident(x))
    handle.remove()
    assert len(seen) == 3
    for ours, theirs in zip(module.parameters(), resident.parameters(), strict=True):
        assert ours.device == ours.grad.device == torch.device("cpu")
        assert_same_bytes(ours.grad, theirs.grad)
    for name, theirs in resident.state_dict().items():
        assert_same_bytes(module.state_dict()[name], theirs)


@torch.library.custom_op("peer_dlpack_tests::correlate", mutates_args=())
def correlate(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(weight[0]).conj()) @ weight


def sparse_product(weight, x):
    rows = torch.arange(WIDTH + 1, device=x.device)
    sparse = torch.sparse_csr_tensor(rows, rows[:-1], weight[0].detach())
    return lambda: sparse.to_dense()


READS = [
    lambda it, x: it.chunk(2)[1] @ x[0].t(),
    lambda it, x: it.narrow(0, 3, 5).diff(),
    lambda it, x: torch.linalg.vecdot(*torch.view_as_complex(it.view(2, -1, 2))),
    lambda it, x: F.conv1d(x, it[:6, :3].unsqueeze(2), padding="same"),
    lambda it, x: torch.tensordot(x, it, 1),
    lambda it, x: torch.cdist(it, x[0]),
    lambda it, x: torch.tensor(float(f"{it[0, 0]:.3f}")),
    correlate,
    sparse_product,
]


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_a_kernel_calls_is_as_resident(device, mode, is_cast):
    module, resident, x = twins(stack(), device)
    offload(module, device, LAYER)
    with mode(), torch.autocast(x.device.type, enabled=is_cast):
        for read in READS:
            results = [read(it[0].weight, x) for it in (module, resident)]
            module(x)
            assert_same_bytes(*(it() if callable(it) else it for it in results))


UPDATES = [
    lambda it: it.mul_(2),
    lambda it: it.data.add_(1),
    lambda it: it.t()[3].zero_(),
    lambda it: it.__setitem__((slice(None), 2), 5.0),
    lambda it: torch.neg(it, out=it),
    lambda it: torch._foreach_add_([it], 1.0),
    lambda it: it.view(torch.int32).bitwise_xor_(1),
]


@on_each_device
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_in_place_is_seen_by_later_passes(device, update):
    module, resident, x = twins(stack(), device)
    handle = offload(module, device, 6 * LAYER)
    with torch.no_grad():
        module(x)
        for parameter in (*module.parameters(), *resident.parameters()):
            if parameter.dim() == 2:
                update(parameter)
        assert_same_bytes(module(x), resident(x))
    handle.remove()
    assert_same_bytes(module.to(device)(x), resident(x))


@on_each_device
@pytest.mark.filterwarnings("error")
def test_data_can_be_replaced_and_put_back(device):
    module, resident, x = twins(stack(24), device)
    handle = offload(module, device, 3 * LAYER)
    for model in (module, resident):
        first, second = model[0].weight, model[1].weight
        old, new = first.data, torch.eye(WIDTH, device=device)
        first.data = new
        new.mul_(2), first.data.add_(1)
        assert first.data_ptr() == new.data_ptr()
        model.results = [model(x)]
        first.data, second.data = second.data, old
        model.results.append(model(x))
    with pytest.warns(UserWarning, match="outside the budget"):
        module.double()
    for model in (module, resident.double()):
        model(x.double()).sum().backward()
        model.results.append(model[0].weight.grad)
    for ours, theirs in zip(module.results, resident.results, strict=True):
        assert_same_bytes(ours, theirs)
    handle.remove()
    assert not streamed(module) and module[0].weight.is_cpu
    assert_same_bytes(module.to(device)(x.double()), resident(x.double()))


@on_each_device
@pytest.mark.filterwarnings("ignore:An output with one or more")
def test_what_cannot_be_right_is_refused(device):
    module = stack()
    earlier = module.state_dict()
    offload(module, device, LAYER, pin_limit=0)
    weight = module[0].weight
    for call in (lambda: weight.detach().resize_(1), lambda: weight.detach().set_()):
        with pytest.raises(RuntimeError, match="offloaded weight"):
            call()
    with pytest.raises(RuntimeError, match="offloaded weight"):
        weight.data = torch.eye(WIDTH, device=device).to_sparse()
    for rows in (1, 3 * WIDTH):
        with torch.no_grad(), pytest.raises(RuntimeError, match="resiz"):
            torch.neg(torch.ones(rows, WIDTH, device=device), out=weight)
    with pytest.raises(BufferError, match="export a clone"):
        torch.from_dlpack(weight.detach())
    with pytest.raises(RuntimeError, match="pass a clone"):
        torch.ops._c10d_functional.all_reduce(weight.detach(), "sum", "0")
    with pytest.raises(RuntimeError, match="pinned or offloaded"):
        earlier["0.weight"].share_memory_()
    assert_same_bytes(weight.clone(), stack()[0].weight)
    with pytest.raises(RuntimeError, match="no address"):
        weight.data_ptr()
    with pytest.raises(ValueError, match=r"0\.weight is offloaded already"):
        offload(module, device)
    with pytest.raises(ValueError, match="weight is on meta"):
        offload(nn.Linear(2, 2, device="meta"), device)
    with pytest.raises(ValueError, match="lazy"):
        offload(nn.LazyLinear(2), device)
    assert module.to(device) is module and weight.dtype == torch.float32


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Module"):
        pdt.offload({}, "cuda")
    with pytest.raises(TypeError, match="number of bytes"):
        pdt.offload(stack(), "cuda", budget="4GB")
    with pytest.raises(ValueError, match="pass a GPU"):
        pdt.offload(stack(), "cpu")


@on_each_device
def test_state_can_be_saved_loaded_and_kept_past_remove(device):
    module, resident, x = twins(stack(), device)
    handle = offload(module, device, 6 * LAYER)
    state, file = module.state_dict(), io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 13 * LAYER
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert_same_bytes(copy.deepcopy(module)(x), resident(x))
    assert state["0.weight"].tolist() == resident[0].weight.tolist()
    assert "Parameter" in repr(module[0].weight)
    module.load_state_dict({name: torch.zeros_like(it) for name, it in saved.items()})
    assert not module(x).any()
    module.load_state_dict(saved)
    output = module(x)
    handle.remove()
    for name, expected in resident.state_dict().items():
        assert_same_bytes(state[name].clone(), expected)
    assert_same_bytes(output, resident(x))


class Tagged(nn.Parameter):
    def doubled(self):
        return self * self.factor


class Marked(torch.Tensor):
    """It has the default `__torch_function__`, so results are of this class too."""


class Flattened(Wrapper):
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Flattened(parts["inner"])


@on_each_device
@pytest.mark.parametrize("kind", ["wrapper", "flattened", "nested", "tagged", "marked"])
def test_subclasses_stream_and_stay_what_they_are(device, kind):
    make = {
        "wrapper": lambda it: nn.Parameter(Wrapper(it), False),
        "flattened": lambda it: nn.Parameter(Flattened(it), False),
        "nested": lambda it: nn.Parameter(Flattened(Wrapper(it)), False),
        "tagged": Tagged,
        "marked": lambda it: nn.Parameter(it.as_subclass(Marked)),
    }[kind]
    module, resident, x = twins(stack(), device)
    for layer in module:
        layer.weight = make(layer.weight.data)
        layer.weight.factor = 2
    weight, before = module[5].weight, type(module[5].weight)
    handle = offload(module, device, 3 * LAYER)
    assert isinstance(weight, before) and (weight.device, weight.factor) == (x.device, 2)
    with torch.no_grad(), counting() as moved:
        result = module(x[0])
    while isinstance(result, Wrapper):
        result = result.inner
    assert_same_bytes(result.as_subclass(torch.Tensor), resident(x[0]))
    assert sum(moved.values()) > 11 * LAYER
    if kind == "tagged":
        assert_same_bytes(weight.doubled(), resident[5].weight * 2)
    handle.remove()
    assert module[5].weight is weight and (type(weight), weight.device.type) == (before, "cpu")


@on_each_device
@pytest.mark.parametrize("access", [mmap.ACCESS_COPY, mmap.ACCESS_READ, mmap.ACCESS_WRITE])
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_weights_mapped_from_a_file(device, access, tmp_path):
    module, resident, x = twins(stack(), device)
    contents = bytes(8) + b"".join(it.detach().numpy().tobytes() for it in module.parameters())
    (tmp_path / "weights").write_bytes(contents)
    with (tmp_path / "weights").open("r+b") as file:
        mapping, start = mmap.mmap(file.fileno(), 0, access=access), 8
    for it in module.parameters():
        flat = torch.frombuffer(mapping, dtype=it.dtype, count=it.numel(), offset=start)
        it.data, start = flat.view(it.shape), start + it.nbytes
    before, handle = snapshot(module), offload(module, device, 4 * LAYER)
    with torch.no_grad():
        assert_same_bytes(module(x), resident(x))
        if access == mmap.ACCESS_READ and device != "cpu":
            with pytest.raises(RuntimeError, match="read-only"):
                streamed(module)[0].zero_()
    handle.remove()
    assert snapshot(module) == before and (tmp_path / "weights").read_bytes() == contents


@on_each_device
def test_an_exception_in_a_pass_or_an_operation_harms_no_later_one(device):
    module, resident, x = twins(stack(), device)
    offload(module, device, LAYER, pin_limit=0)
    for index in range(12):
        hook = module[index].register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            module(x)
        hook.remove()
        with pytest.raises(RuntimeError, match="shapes"):
            module[index](x[..., 1:])
        assert_same_bytes(module(x), resident(x))


def interrupted_at(line, function):
    """Raises KeyboardInterrupt at that line of ours, and says whether `function` got so far."""
    left = line

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.endswith(("_offload.py", "_weights.py")):
            return None
        left -= event == "line"
        if left == 0:
            left = -1
            raise KeyboardInterrupt
        return trace

    # A line event also comes where a `with` is left, and would skip its exit.
    with torch.inference_mode(False), torch.enable_grad(), torch._C._EnableTorchFunction():
        sys.settrace(trace)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
    return False


@on_each_device
def test_an_interrupt_anywhere_in_set_up_leaves_the_module_as_it_was(device):
    module = nn.Sequential(*stack(2), nn.BatchNorm1d(3))
    before, line = snapshot(module), 3
    budget = least_budget(module, device)
    while interrupted_at(line, lambda: offload(module, device, budget)):
        assert snapshot(module) == before, line
        assert not module[0].weight.is_pinned()
        line += 1 if device == "cpu" else 7
    assert line > 200 and streamed(module)


@on_each_device
def test_threads_share_a_module(device):
    module, resident, x = twins(stack(), device)
    offload(module, device, 3 * LAYER)
    results = []

    def run():
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            results.extend([module(x).cpu() for _ in range(10)])

    threads = [threading.Thread(target=run) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(results) == 30
    for result in results:
        assert_same_bytes(result, resident(x))


@on_each_device
def test_a_buffer_that_the_module_replaces_comes_home(device):
    module = stack(4)
    module.register_buffer("cache", torch.zeros(64 * KIB))
    handle = offload(module, device)
    module.cache = module.cache + 1
    module.register_buffer("more", torch.ones(2, device=device))
    handle.remove()
    assert module.cache.eq(1).all() and module.cache.is_cpu and module.more.is_cpu


@on_each_device
@pytest.mark.parametrize("budget", [2 * LAYER, 20 * LAYER])
def test_ties_classes_and_flags_come_home(device, budget):
    module = stack()
    module.rows = nn.Parameter(module[0].weight.data[:5])
    module.register_buffer("leaf", torch.ones(3, requires_grad=True))
    handle = offload(module, device, budget)
    module.made = nn.Parameter(module[1].weight.data)
    module[0].weight.data[5:].add_(1)
    assert module.leaf.requires_grad
    handle.remove()
    assert module.rows.data_ptr() == module[0].weight.data_ptr() and module.leaf.requires_grad
    assert type(module.made) is nn.Parameter
    assert_same_bytes(module[0].weight[5:], stack()[0].weight[5:] + 1)


@on_each_device
def test_a_compiled_module_gives_the_same_result(device):
    module, resident, x = twins(stack(4), device)
    offload(module, device, LAYER)
    with torch.no_grad():
        assert_same_bytes(torch.compile(module, backend="aot_eager")(x), resident(x))


@pytest.mark.gpu
@pytest.mark.parametrize("pin_limit", [None, 0])
def test_passes_on_any_stream_wait_for_their_weights_and_hold_the_ring(pin_limit):
    module, resident, x = twins(stack(), "cuda:0")
    offload(module, "cuda:0", 3 * LAYER, pin_limit=pin_limit)
    module[5].register_forward_pre_hook(lambda *_: delay(0.01))
    expected, results = resident(x), []
    streams = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.no_grad(), torch.cuda.stream(stream):
            results.append(module(x))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bytes(result, expected)


@pytest.mark.gpu
def test_a_pass_over_pinned_weights_does_not_wait_for_the_gpu():
    module, _, x = twins(stack(), "cuda:0")
    pdt.offload(module, "cuda")
    with torch.no_grad():
        module(x)
        delay(0.5)
        module(x)
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [37 * MIB + 1, 101 * MIB])
def test_memory_stays_in_budget_and_is_given_back(budget):
    module = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
    x = torch.randn(1, 2048, device="cuda")
    F.linear(x, torch.zeros(2048, 2048, device="cuda"), x[0])  # cuBLAS takes its workspace.
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, weight = torch.cuda.memory_allocated(), module[0].weight.data
    handle = pdt.offload(module, 0, budget=budget)
    with torch.no_grad():
        module(x), module(x)
    assert torch.cuda.max_memory_allocated() - before <= budget + 64 * KIB
    assert weight.is_pinned()
    handle.remove()
    assert torch.cuda.memory_allocated() == before and not weight.is_pinned()


@pytest.mark.gpu
def test_a_kernel_that_takes_the_address_reads_and_writes_the_weight():
    import cupy

    module, resident, x = twins(stack(), "cuda:0")
    pdt.offload(module, "cuda", budget=3 * LAYER)
    double = cupy.RawKernel('extern "C" __global__ void f(float *w) { w[threadIdx.x] *= 2; }', "f")
    with torch.no_grad():
        for model in (module, resident):
            model(x)
            delay()
            double((1,), (WIDTH,), (cupy.uint64(model[0].weight.data_ptr()),))
        assert_same_bytes(module(x), resident(x))


@pytest.mark.gpu
def test_a_plain_alias_raises_after_remove():
    module, resident, _ = twins(stack(), "cuda:0")
    handle, alias = pdt.offload(module, "cuda", budget=LAYER), torch.empty(0, device="cuda")
    alias.data = module[0].weight.data
    assert_same_bytes(alias + 1, resident[0].weight + 1)
    handle.remove()
    with pytest.raises(RuntimeError, match="before remove"):
        alias + 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_is_refused_and_stays_valid():
    module, resident, x = twins(stack(), "cuda:0")
    pdt.offload(module, "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captured"):
        module[0].weight.sum()
    assert_same_bytes(module(x), resident(x))


@pytest.mark.parametrize(
    "store",
    [
        pytest.param("cpu", marks=pytest.mark.gpu),
        pytest.param("cuda:0", marks=pytest.mark.gpu),
        pytest.param("cuda:1", marks=pytest.mark.two_gpus),
    ],
)
@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
@pytest.mark.parametrize("route", ["auto", "staged"])
def test_any_store_from_any_home(store, home, route, monkeypatch):
    monkeypatch.setenv("PEER_DLPACK_ROUTE", route)
    module, resident, x = twins(stack().to(home), "cuda:0")
    handle = pdt.offload(module, "cuda:0", store=store, budget=5 * LAYER)
    with torch.no_grad(), counting() as moved:
        for model in (module, resident):
            model[0].weight.mul_(2)
        for _ in range(3):
            assert_same_bytes(module(x), resident(x))
    assert "staged" in moved or store == "cpu" or route == "auto"
    handle.remove()
    assert {it.device for it in module.parameters()} == {torch.device(home)}
    assert_same_bytes(module.cuda()(x), resident(x))
