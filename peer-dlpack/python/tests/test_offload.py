"""Passes of an offloaded module: their order, budget, threads and streams."""

import copy
import gc
import threading

import pytest
from offload_support import (
    LAYER,
    WIDTH,
    F,
    least_budget,
    nn,
    offload,
    on_each_device,
    snapshot,
    stack,
    streamed,
    twins,
)
from support import KIB, MIB
from torch_support import assert_same_bytes, counting, delay, torch

import peer_dlpack.torch as pdt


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
