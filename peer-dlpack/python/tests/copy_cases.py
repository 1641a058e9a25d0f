"""Awkward copies between two devices, and all that a program can observe of one."""

import copy
import io
import itertools
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

from torch_support import Wrapper, torch

SHAPE = (6, 40, 60, 90)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [
    *FLOATS,
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128),
]


@dataclass
class Case:
    name: str
    # From the source's and the destination's device, and whether the copy is non-blocking.
    run: Callable
    # Whether a large copy between pageable memory and the GPU must come to us.
    is_taken: bool = True


def data(device, shape=SHAPE, dtype=torch.float32, *, bits=False):
    """Made on `device` itself. With `bits`, any bit pattern: NaNs, infinities and denormals."""
    if dtype is torch.bool:
        return torch.randint(2, shape, device=device).bool()
    if bits:
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, dtype=torch.uint8, device=device).view(dtype)
    if dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=device)
    return (torch.randn(shape, device=device) * 90).to(dtype)


def _parameter(x):
    return torch.nn.Parameter(x, requires_grad=False)


class Tagged(torch.Tensor):
    """Its methods must run only when the program calls them."""

    def copy_(self, *arguments):
        warnings.warn("the subclass's copy_ ran", stacklevel=1)
        return super().copy_(*arguments)


LAYOUTS = {
    "dense": lambda x: x,
    "flat": lambda x: x.view(-1),
    "odd offset": lambda x: x.view(-1)[1:-2],
    "transposed": lambda x: x.transpose(1, 3),
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "cropped channels last": lambda x: LAYOUTS["channels last"](x)[:, :, 3:-3, 5:],
    "rows": lambda x: x[..., :70],
    "gapped": lambda x: x[..., ::2],
    "gapped and permuted": lambda x: x[:, ::2].permute(3, 1, 0, 2),
    "axes of one": lambda x: x[None, :, None].transpose(0, 2),
    "parameter": _parameter,
    "subclass": lambda x: x.as_subclass(Tagged),
    "lazy clone": lambda x: x._lazy_clone(),
}
SOURCE_LAYOUTS = {
    "expanded": lambda x: x[:, None].expand(-1, 2, -1, -1, -1),
    "overlapping windows": lambda x: x.view(-1).unfold(0, 64, 48),
}
# These are small, or what PyTorch alone knows how to copy.
LEFT = {
    "scalar": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:0],
    "small": lambda x: x[0, 0],
    "expanded row": lambda x: x[0, 0, 0].expand(SHAPE),
    "conjugate": lambda x: torch.view_as_complex(x.view(-1, 2)).conj(),
    "negative": torch._neg_view,
    "named": lambda x: x.rename("n", "c", "h", "w"),
    "sparse": lambda x: x[0].relu().to_sparse(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 2.0, 3, torch.qint8),
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "bits": lambda x: x.view(torch.bits16),
}


def _layout_cases():
    for name, view in (LAYOUTS | SOURCE_LAYOUTS | LEFT).items():

        def to(here, there, non_blocking, view=view):
            # A non-blocking `to` gives pinned memory on the host.
            return view(data(here)).to(
                there, non_blocking=non_blocking and there != "cpu", copy=True
            )

        def from_view(here, there, non_blocking, view=view):
            src = view(data(here))
            dst = torch.zeros(src.shape, dtype=src.dtype, device=there)
            return dst.copy_(src, non_blocking)

        def into_view(here, there, non_blocking, view=view):
            whole = data(there)
            dst = view(whole)
            src = data(here, dst.shape, dst.dtype)
            return dst.copy_(src, non_blocking), whole

        is_taken = name not in LEFT
        yield Case(f"to, {name}", to, is_taken)
        yield Case(f"copy_ from {name}", from_view, is_taken)
        # Writes to elements that overlap race in stock PyTorch too.
        if name != "overlapping windows":
            yield Case(f"copy_ into {name}", into_view, name in LAYOUTS)


def _cast_cases():
    for (old, new), bits in itertools.product(itertools.product(DTYPES, DTYPES), (False, True)):

        def cast(here, there, non_blocking, old=old, new=new, bits=bits):
            src = data(here, (1031, 1027), old, bits=bits)
            return torch.empty(src.shape, dtype=new, device=there).copy_(src, non_blocking)

        yield Case(f"{old} to {new}{', any bits' if bits else ''}".replace("torch.", ""), cast)


def _model(device):
    with torch.device(device):
        model = torch.nn.Sequential(*(torch.nn.Linear(800, 800) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


def _other_cases():
    def case(function, is_taken=True):
        return Case(function.__name__.replace("_", " "), function, is_taken)

    def left(function):
        return case(function, is_taken=False)

    @case
    def indexed_assignment(here, there, _):
        dst = data(there)
        dst[1:4] = data(here)[2:5]
        dst[:, 7] = data(here)[:, 0]
        return dst

    @case
    def broadcast_of_a_large_source(here, there, non_blocking):
        return data(there, (2, *SHAPE)).copy_(data(here), non_blocking)

    @case
    def broadcast_and_cast(here, there, non_blocking):
        return data(there, (2, *SHAPE)).copy_(data(here, dtype=torch.half), non_blocking)

    @left
    def broadcast_of_a_row(here, there, non_blocking):
        return data(there).copy_(data(here, (90,)), non_blocking)

    @left
    def a_number(_, there, non_blocking):
        return data(there).copy_(2.5, non_blocking)

    @left
    def shapes_that_differ(here, there, non_blocking):
        return data(there).copy_(data(here)[:, 1:], non_blocking)

    @left
    def too_many_axes(here, there, non_blocking):
        return data(there).copy_(data(here)[None], non_blocking)

    @left
    def from_meta(_, there, non_blocking):
        return data(there).copy_(torch.empty(SHAPE, device="meta"), non_blocking)

    @left
    def into_a_leaf(here, there, non_blocking):
        return data(there).requires_grad_().copy_(data(here), non_blocking)

    @left
    def into_an_inference_tensor(here, there, non_blocking):
        with torch.inference_mode():
            dst = data(there)
        return dst.copy_(data(here), non_blocking)

    @left
    def names_that_differ(here, there, non_blocking):
        return data(there).rename(*"abcd").copy_(data(here).rename(*"abce"), non_blocking)

    @case
    def in_inference_mode(here, there, non_blocking):
        with torch.inference_mode():
            return data(there).copy_(data(here, dtype=torch.half), non_blocking).clone()

    @case
    def under_autocast(here, there, _):
        with torch.autocast("cuda"), torch.autocast("cpu"):
            return data(here, dtype=torch.half).to(there, torch.float, copy=True)

    @case
    def with_a_default_device(here, there, _):
        src = data(here)
        with torch.device("meta"):
            return src.to(there, torch.half, copy=True)

    @case
    def to_another_memory_format(here, there, _):
        return data(here).to(there, memory_format=torch.channels_last, copy=True)

    @case
    def rounding_into_a_transpose(here, there, non_blocking):
        return data(there, dtype=torch.half).mT.copy_(data(here).mT.contiguous(), non_blocking)

    @case
    def rounding_from_gaps(here, there, non_blocking):
        return data(there, dtype=torch.bfloat16)[..., :45].copy_(data(here)[..., ::2], non_blocking)

    @case
    def rounding_without_nans(here, there, non_blocking):
        src = data(here, (1031, 1027), bits=True).nan_to_num(0.0, torch.inf, -torch.inf)
        # Halfway between two neighbours, in each of the narrow types.
        src.view(torch.int32)[::3] &= ~0xFFF
        src.view(torch.int32)[1::3] &= ~0x7FFF
        kinds = (torch.half, torch.bfloat16)
        return [
            torch.empty_like(src, dtype=it, device=there).copy_(src, non_blocking) for it in kinds
        ]

    @case
    def gradients(here, there, _):
        leaf = data(here).requires_grad_()
        moved = leaf.to(there, torch.float64)
        (first,) = torch.autograd.grad((moved * moved * moved).sum(), leaf, create_graph=True)
        first.backward(torch.ones_like(first))
        return moved, first, leaf.grad

    @case
    def gradients_through_a_view(here, there, non_blocking):
        leaf, dst = data(here).requires_grad_(), data(there)
        dst[1:].copy_(leaf[1:], non_blocking)
        (dst * data(there)).sum().backward()
        return dst, leaf.grad

    @case
    def forward_mode(here, there, _):
        return torch.func.jvp(lambda x: x.to(there, copy=True) * 2, (data(here),), (data(here),))

    @case
    def vmap(here, there, _):
        return torch.vmap(lambda x: x.to(there, copy=True), in_dims=2)(data(here))

    @case
    def a_module(here, there, _):
        model = _model(here).to(there, torch.bfloat16)
        return list(model.state_dict().values()), model[0].weight is model[2].weight

    @case
    def a_state_dict(here, there, _):
        model = _model(there)
        model.load_state_dict(_model(here).state_dict())
        return list(model.parameters())

    @case
    def a_wrapper_subclass(here, there, _):
        return Wrapper(data(here)).to(there, copy=True).inner

    @case
    def a_cast_into_a_subclass(here, there, non_blocking):
        dst = data(there).as_subclass(Tagged)
        return torch.Tensor.copy_(dst, data(here, dtype=torch.half), non_blocking)

    @case
    def with_copy_replaced(here, there, _):
        src = data(here, dtype=torch.half)
        with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError):
            return src.to(there, torch.float)

    @left
    def flushing_denormals(here, there, non_blocking):
        threads = torch.get_num_threads()
        tiny = torch.full(SHAPE, 1e-40, dtype=torch.double, device=here)
        pairs = [(tiny, torch.float), (tiny.float(), torch.double)]
        results = []
        # PyTorch sets only the calling thread.
        torch.set_num_threads(1)
        for flushes in (True, False):
            torch.set_flush_denormal(flushes)
            for src, dtype in pairs:
                results.append(
                    torch.empty_like(src, dtype=dtype, device=there).copy_(src, non_blocking)
                )
        torch.set_num_threads(threads)
        return results

    @case
    def a_nested_tensor(here, there, _):
        nested = torch.nested.nested_tensor([data(here)[0], data(here)[1, :30]])
        return nested.to(there, copy=True).unbind()

    @case
    def a_storage(here, there, _):
        dst = data(there)
        dst.untyped_storage().copy_(data(here).untyped_storage())
        return dst

    @case
    def foreach(here, there, non_blocking):
        dsts = [data(there), data(there).mT]
        torch._foreach_copy_(dsts, [data(here), data(here).mT], non_blocking)
        return dsts

    @case
    def torchscript(here, there, _):
        unit = torch.jit.CompilationUnit("def f(a, b):\n    return a.copy_(b) + 1\n")
        return unit.f(data(there), data(here))

    @case
    def a_trace(here, there, _):
        def function(dst, src):
            return dst.copy_(src) * 2

        traced = torch.jit.trace(
            function, (data(there), data(here, dtype=torch.half)), check_trace=False
        )
        return traced(data(there), data(here, dtype=torch.half)), [
            it.kind() for it in traced.graph.nodes()
        ]

    @left
    def saving_and_loading(here, there, _):
        file = io.BytesIO()
        torch.save(copy.deepcopy(data(here)), file)
        return torch.load(io.BytesIO(file.getvalue()), map_location=there)

    @left
    def pinned_memory(here, there, non_blocking):
        src, dst = (it if it.is_cuda else it.pin_memory() for it in (data(here), data(there)))
        return dst.copy_(src, non_blocking), src.mT.to(there, torch.half, non_blocking)

    return [it for it in locals().values() if isinstance(it, Case)]


def random_case(seed):
    """Random shapes, orders of axes, steps, broadcasts and dtypes on both sides."""

    def run(here, there, non_blocking):
        rng = random.Random(seed)
        shape = [rng.choice([1, 2, 3, 7, 16, 33]) for _ in range(rng.randint(0, 3))]
        rest = rng.choice([300_000, 1_200_000]) // torch.Size(shape).numel() + rng.randint(1, 9)
        shape.insert(rng.randint(0, len(shape)), rest)

        def view(device, shape, dtype):
            order = rng.sample(range(len(shape)), len(shape))
            steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
            sizes = [shape[axis] * steps[axis] + rng.choice([0, 0, 1]) for axis in order]
            whole = data(device, sizes, dtype, bits=rng.random() < 0.3)
            part = whole.permute([order.index(axis) for axis in range(len(shape))])
            return whole, part[tuple(slice(0, n * s, s) for n, s in zip(shape, steps, strict=True))]

        old = rng.choice(DTYPES)
        whole, dst = view(there, shape, rng.choice([old, rng.choice(DTYPES)]))
        _, src = view(here, [1 if rng.random() < 0.15 else n for n in shape], old)
        return dst.copy_(src.expand(shape) if rng.random() < 0.5 else src, non_blocking), whole

    return Case(f"random {seed}", run, is_taken=False)


AWKWARD = [*_layout_cases(), *_other_cases()]
CASTS = list(_cast_cases())


def observe(function, *arguments):
    """A description of the result or error and the warnings, and the bytes of the result."""
    torch.manual_seed(0)
    contents = []

    def describe(it):
        if isinstance(it, list | tuple):
            return [describe(item) for item in it]
        if not isinstance(it, torch.Tensor):
            return it
        facts = [type(it), it.shape, it.dtype, it.device, it.layout, it.names, it.requires_grad]
        facts += [it.is_conj(), it.is_neg(), it.is_inference() or it._version, it._is_zerotensor()]
        if it.is_sparse:
            return [facts, describe([it._indices(), it._values()])]
        if it.is_quantized:
            return [facts, it.q_scale(), describe(it.int_repr())]
        if not it._is_zerotensor():
            storage = it.untyped_storage()
            facts += [it.stride(), it.storage_offset(), storage.resizable(), storage.is_pinned()]
            contents.append(torch.empty(0, dtype=torch.uint8, device=it.device).set_(storage))
        return facts

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = describe(function(*arguments))
        except Exception as error:
            outcome = type(error), str(error)
    if torch.cuda.is_available():
        for gpu in range(torch.cuda.device_count()):
            torch.cuda.synchronize(gpu)
    return (outcome, [str(it.message) for it in caught]), contents


def assert_same_outcome(actual, expected):
    assert actual[0] == expected[0], f"{actual[0]} is not {expected[0]}"
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        assert torch.equal(ours, theirs), f"{int((ours != theirs).sum())} bytes differ"
