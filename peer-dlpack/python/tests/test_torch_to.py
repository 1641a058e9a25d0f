"""`peer_dlpack.torch.to` and `copyto` where they could differ from `Tensor.to` and `copy_`."""

import collections
import copy
import dataclasses
import types

import pytest
from support import MIB
from torch_support import DEVICES, Wrapper, counting, torch

import peer_dlpack as pd
import peer_dlpack.torch as pdt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
on_each_device = pytest.mark.parametrize("device", DEVICES)


def move(x, device, **options):
    return pdt.to(x, device, route="staged", **options)


def as_module(function):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()


def make_fx(function, x, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, **options)(x)


TRACERS = {
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
    "make_fx": make_fx,
    "make_fx before dispatch": lambda function, x: make_fx(function, x, pre_dispatch=True),
    "make_fx with fakes": lambda function, x: make_fx(function, x, tracing_mode="fake"),
    "compile": lambda function, _: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "export": lambda function, x: torch.export.export(as_module(function), (x,)).module(),
}


@on_each_device
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("form", ["tensor", "containers", "copyto"])
def test_a_trace_records_the_move(device, tracer, form):
    def of_tensor(x):
        return move(x, device) * 2

    def of_containers(x):
        moved = move({"a": [x, 3], "b": (x + 0,)}, device, dtype=torch.float64, ties=False)
        return moved["a"][0] + moved["b"][0]

    def of_copyto(x):
        dst = torch.empty_like(x, device=device)
        pdt.copyto({"a": dst}, {"a": x})
        return dst * 2

    function = {"tensor": of_tensor, "containers": of_containers, "copyto": of_copyto}[form]
    traced = TRACERS[tracer](function, torch.ones(MIB))
    result = traced(torch.full((MIB,), 5.0))
    assert result.device == torch.device(device) and bool((result == 10).all())


@on_each_device
def test_function_transforms_and_forward_mode(device):
    x, forward_ad = torch.ones(2, MIB), torch.autograd.forward_ad

    def function(x):
        return move(x, device) * 2

    assert torch.equal(torch.func.grad(lambda x: function(x).sum())(x), 2 * x)
    assert torch.equal(torch.vmap(function)(x).cpu(), 2 * x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent
    assert torch.equal(tangent.cpu(), 2 * x)


@on_each_device
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_values_and_gradients_agree_for_views_of_one_tensor(device, dtype):
    x = torch.ones(4, 4, requires_grad=True)
    p, q, r = move([x, x.view(-1), x.detach()], device, dtype=dtype)
    p.mul_(3)
    r.mul_(5)
    q.sum().backward()
    assert bool((q == 1).all()) and bool((p == 3).all()) and bool((x.grad == 1).all())


@on_each_device
@pytest.mark.parametrize("route", ["auto", "staged"])
@pytest.mark.parametrize("dtype", [None, torch.int32])
def test_ties_can_be_parted(device, route, dtype):
    ids = torch.arange(6)
    batch = {"input_ids": ids, "labels": ids, "same": ids.detach()}
    tied = pdt.to(batch, device, dtype, route=route)
    assert len({it.data_ptr() for it in tied.values()}) == 1
    parted = pdt.to(batch, device, dtype, ties=False, route=route)
    parted["labels"][:] = parted["same"][:] = -100
    assert parted["input_ids"].tolist() == ids.tolist() == list(range(6))


class Custom:
    def __init__(self, *arguments, **options):
        self.call = arguments, options

    def to(self, *arguments, **options):
        return Custom(*arguments, **options)


@on_each_device
def test_an_objects_own_to_decides(device):
    class Stays(torch.nn.Linear):
        def to(self, device):
            self.asked = device
            return self

    target = torch.device(device)
    assert move(Custom(), device).call == ((target,), {})
    assert move({"a": [Custom()]}, device, dtype=torch.half)["a"][0].call[1] == {
        "dtype": torch.half
    }
    module = Stays(2, 2)
    address = module.weight.data_ptr()
    assert move([module], device)[0].asked == target and module.weight.data_ptr() == address
    packed = move(torch.nn.utils.rnn.pack_sequence([torch.ones(2)]), device)
    assert packed.data.device == target and packed.batch_sizes.is_cpu


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tensor: object
    label: str = "kept"


class ReadOnly(collections.abc.Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


HOLDERS = {
    "dataclass": (Frozen, lambda it: it.tensor),
    "namespace": (lambda x: types.SimpleNamespace(a=[x]), lambda it: it.a[0]),
    "mapping proxy": (lambda x: types.MappingProxyType({"a": x}), lambda it: it["a"]),
    "mapping": (lambda x: ReadOnly({"a": x}), lambda it: it["a"]),
    "frozen dict": (lambda x: FrozenDict(a=x), lambda it: it["a"]),
    "deque": (lambda x: collections.deque([x], 3), lambda it: it[0]),
    "set": (lambda x: frozenset([x]), lambda it: next(iter(it))),
}


@on_each_device
@pytest.mark.parametrize("kind", HOLDERS)
def test_other_containers(device, kind):
    x, (hold, take) = torch.arange(3), HOLDERS[kind]
    holder = hold(x)
    for moved in (move(holder, device), move([holder], device)[0]):
        assert type(moved) is type(holder) and take(holder) is x is not take(moved)
        assert take(moved).device == torch.device(device) and take(moved).tolist() == [0, 1, 2]
    without_tensors = Frozen("text")
    assert move([without_tensors], device)[0] is without_tensors


class Opaque:
    def __init__(self, held):
        self.held, self.cycle = held, [self]
        self.cycle.append(self.cycle)


@pytest.mark.filterwarnings("error::UserWarning")
def test_no_tensor_stays_behind_silently():
    x, model = torch.ones(2), torch.nn.Linear(1, 1)
    cache = Opaque([Opaque({"keys": x})])
    for hidden in (Opaque(x), cache, Opaque(model), {"a": x}.values(), model.parameters()):
        with pytest.warns(UserWarning, match="stays on cpu") as caught:
            assert pdt.to([hidden], "meta")[0] is hidden
        assert caught[0].filename == __file__ and pdt.to([hidden], "cpu")[0] is hidden
    harmless = [Opaque("text"), torch, Opaque, len]
    assert pdt.to(harmless, "meta") == harmless


def test_what_holds_no_tensor_passes_through():
    class Quantity:
        def to(self, unit):
            raise ValueError(f"{unit} is no unit")

    class Config(ReadOnly):
        def __init__(self, name, items):
            super().__init__(items)

    cyclic = types.SimpleNamespace(sizes=[1, 2])
    cyclic.parent = cyclic
    items = [Quantity(), Config("name", {"sizes": [1, 2]}), Frozen([1]), cyclic]
    assert all(a is b for a, b in zip(move(items, "cpu"), items, strict=True))
    items[0].held = torch.ones(1)
    with pytest.raises(ValueError, match="no unit"):
        move(items, "cpu")


def test_a_to_that_works_in_place():
    class Encoding(collections.UserDict):
        def to(self, device):
            self.data = {key: it.to(device) for key, it in self.items()}

    encoding = Encoding(ids=torch.ones(1))
    assert pdt.to(encoding, "meta")["ids"].is_meta and encoding["ids"].is_cpu


def test_an_operation_gets_the_callers_own_records():
    state = types.SimpleNamespace(steps=0, held=torch.ones(1))
    pdt.on_device(lambda _, it: setattr(it, "steps", 1), "cpu", route="staged")(state.held, state)
    assert state.steps == 1


@on_each_device
def test_autograds_corners(device):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: None)

    x = torch.ones(4, requires_grad=True)
    Stop.apply(move(x, device)).sum().backward()
    assert x.grad is None
    jacobian = torch.autograd.functional.jacobian(lambda x: move([x], device)[0], x, vectorize=True)
    assert torch.equal(jacobian.cpu(), torch.eye(4))
    with torch.inference_mode(), torch.enable_grad():
        assert not move([x], device)[0].requires_grad
    module = torch.nn.Module()
    module.register_buffer("x", x)
    assert move(module, device).x.requires_grad


def test_parting_leaves_neighbours_in_one_buffer_alone():
    flat = torch.zeros(8)
    items = [flat[:4], flat[4:], flat[3:5]]
    parted = pdt.to(items, "cpu", ties=False)
    assert [a is b for a, b in zip(parted, items, strict=True)] == [True, True, False]


@dataclasses.dataclass
class Batch:
    x: object
    size: int = 1


def test_compiling_other_containers_and_spellings():
    def function(x):
        state, batch = pdt.to([collections.OrderedDict(a=x), Batch(x)], "cpu", torch.half)
        return state["a"] + batch.x

    x = torch.ones(2)
    assert torch.compile(function, fullgraph=True, backend="eager")(x).dtype == torch.half
    assert torch.compile(lambda x: pdt.to(x, " CPU") + 1, backend="eager")(x).tolist() == [2, 2]


def test_copyto_tells_narrow_integers_apart():
    with pytest.raises(ValueError, match="uint4"):
        pdt.copyto(
            torch.zeros(4, dtype=torch.uint8), torch.zeros(4, dtype=torch.uint8).view(torch.uint4)
        )


@pytest.mark.gpu
def test_a_wrappers_inner_tensors_take_our_route():
    inner = torch.randn(MIB)
    with counting() as moved:
        there = pdt.to(Wrapper(inner), "cuda")
        back = pdt.to({"a": move(there, "cuda")}, "cpu")["a"]
        inner.cuda()
    assert type(back) is Wrapper and torch.equal(back.inner, inner)
    assert moved == dict.fromkeys(["upload", "download", "staged"], inner.nbytes)


@pytest.mark.gpu
def test_the_backward_pass_of_a_cast_takes_our_route():
    x = torch.ones(8, device="cuda", requires_grad=True)
    y = move(x, "cuda", dtype=torch.complex64)
    with counting() as moved:
        (y * (2 + 3j)).real.sum().backward()
    assert x.grad.tolist() == [2] * 8 and "staged" in moved


@on_each_device
@pytest.mark.parametrize("setting", ["swap", "overwrite"])
def test_modules_under_other_conversion_settings(device, setting):
    def facts(model):
        first, last = model[0].weight, model[1].weight
        tensors = [it for weight in (first, last) for it in (weight, weight.grad)]
        return first is last, [(type(it), it.device, it.tolist()) for it in tensors]

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    reference = copy.deepcopy(model)
    for it in (model, reference):
        it(torch.ones(4)).sum().backward()
    turn = getattr(torch.__future__, f"set_{setting}_module_params_on_conversion")
    turn(True)
    try:
        assert facts(move(model, device)) == facts(reference.to(device))
    finally:
        turn(False)


@on_each_device
def test_a_module_is_cast_as_by_its_own_to(device):
    model = pdt.to(torch.nn.BatchNorm1d(4), device, torch.half)
    assert (model.weight.dtype, model.num_batches_tracked.dtype) == (torch.half, torch.int64)
    assert model.weight.device == torch.device(device)


@on_each_device
def test_a_host_result_can_be_resized(device):
    (result,) = move([torch.ones(MIB, device=device)], "cpu")
    assert result.untyped_storage().resize_(0).nbytes() == 0
    assert move(torch.ones(MIB, device=device), "cpu").resize_(2 * MIB)[MIB - 1] == 1


def test_other_spellings_of_the_target():
    x = torch.ones(2)
    for meta in ("meta", " Meta", torch.device("meta")):
        assert (
            pdt.to({"a": x}, meta)["a"].is_meta and pdt.to(torch.nn.Linear(1, 1), meta).bias.is_meta
        )
    for results in (pdt.to([x], torch.half), pdt.to([x], x.half()), pdt.to([x], None, torch.half)):
        assert results[0].dtype == torch.half
    assert pdt.to(x, "cpu") is x is not pdt.to(x, "cpu", copy=True)


@on_each_device
def test_copyto_pairs_dicts_by_key(device):
    src = {"a": torch.ones(2), "b": [torch.arange(3)]}
    dst = {
        "b": [torch.zeros(3, dtype=torch.int64, device=device)],
        "a": torch.zeros(2, device=device),
    }
    with pytest.raises(ValueError, match="'c'"):
        pd.torch.copyto(dst, src | {"c": torch.ones(1)})
    assert not dst["a"].any()
    pd.torch.copyto(dst, src)
    assert (dst["a"].tolist(), dst["b"][0].tolist()) == ([1, 1], [0, 1, 2])
