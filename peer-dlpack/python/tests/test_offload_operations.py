"""What a program may do with a streamed weight, and what is refused."""

import copy
import io

import pytest
from offload_support import (
    LAYER,
    WIDTH,
    F,
    nn,
    offload,
    on_each_device,
    stack,
    streamed,
    twins,
)
from torch_support import assert_same_bytes, delay, torch

import peer_dlpack.torch as pdt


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
