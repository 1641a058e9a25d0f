"""The rows of the table. Each function yields its cases."""

import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import contenders
import torch
from contenders import BOUNCE, DOWN, DUPLEX, LINK, OURS, PYTORCH
from measure import GIB, KIB, MIB, Effort, copying, on_host, once, race, random_bytes, size_name

import peer_dlpack.torch as pdt

PAGEABLE = "ours, pageable"


@dataclass
class Case:
    name: str
    bytes: int
    seconds: dict[str, float]
    # How many times as fast as each contender we must be.
    targets: dict[str, float] = field(default_factory=dict)


@dataclass
class Setup:
    data: contenders.Data
    effort: Effort
    large: tuple[int, ...]
    others: bool  # Whether CuPy and JAX take part.

    def main_move(self, move, count):
        # They are slow, so only at the first size.
        others = self.others and count <= self.large[0]
        movers = move(self.data, count, self.effort, others=others)
        return self.data.race_with_link(movers, contenders.DIRECTIONS[move], count, self.effort)

    def against(self, ours, pytorch, expected, **options):
        movers = {OURS: ours} | ({PYTORCH: pytorch} if self.effort.slow_peers else {})
        return race(movers, expected, self.effort, **options)


def staged(setup):
    for count in setup.large:
        seconds = setup.main_move(contenders.staged, count)
        targets = {LINK: 0.9, DUPLEX: 0.97, PYTORCH: 30, BOUNCE: 1.6}
        yield Case(f"GPU to GPU, staged, {size_name(count)}", count, seconds, targets)


def upload(setup):
    for count in setup.large:
        seconds = setup.main_move(contenders.upload, count)
        yield Case(f"Pageable to GPU, {size_name(count)}", count, seconds, {LINK: 0.9, PYTORCH: 6})


def existing(setup):
    for count in setup.large:
        gpu, host = setup.data.gpu[:count], torch.zeros(count, dtype=torch.uint8)
        movers = {OURS: copying(pdt.copyto, host, gpu)}
        if setup.effort.slow_peers:
            movers[PYTORCH] = copying(torch.Tensor.copy_, host, gpu)
        seconds = setup.data.race_with_link(movers, (DOWN,), count, setup.effort, reset=host.zero_)
        name = f"GPU to existing pageable, {size_name(count)}"
        yield Case(name, count, seconds, {LINK: 0.9, PYTORCH: 2.5})


def download(setup):
    for count in setup.large:
        seconds = setup.main_move(contenders.download, count)
        yield Case(f"GPU to new host memory, {size_name(count)}", count, seconds, {PYTORCH: 12})


def raw(setup):
    """`copy_` between these kinds of memory is one driver call."""
    count, data = setup.large[-1], setup.data
    gpu, pinned, scratch = data.gpu[:count], data.pinned[:count], data.scratch[:count]
    for name, dst, src in (
        ("Pinned to GPU", scratch, pinned),
        ("GPU to pinned", pinned, gpu),
        ("Within a GPU", scratch, gpu),
    ):
        movers = {
            OURS: copying(pdt.copyto, dst, src),
            PYTORCH: copying(torch.Tensor.copy_, dst, src),
        }
        seconds = race(movers, gpu, setup.effort, reset=dst.zero_)
        yield Case(f"{name}, {size_name(count)}", count, seconds, {PYTORCH: 0.98})


def _state_dict():
    """GPT-2 medium's stack of layers: 24 of width 1,024, in float32, on the GPU."""
    with torch.device("cuda"):
        layers = [torch.nn.TransformerEncoderLayer(1024, 16, 4096) for _ in range(24)]
        state = torch.nn.Sequential(torch.nn.Embedding(50257, 1024), *layers).state_dict()
    return {key: tensor.normal_() for key, tensor in state.items()}


def checkpoint(setup):
    """Each run maps the file anew and unmaps it, on the clock."""
    from safetensors.torch import load_file, save_file

    gpu = _state_dict()
    count = sum(tensor.nbytes for tensor in gpu.values())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_file(gpu, path)
        movers = {OURS: lambda: pdt.to(load_file(path), "cuda")}
        if setup.effort.slow_peers:
            movers[PYTORCH] = lambda: load_file(path, device="cuda")
        seconds = race(movers, gpu, Effort(3 * setup.effort.seconds, setup.effort.least))
        mapping = statistics.median(once(lambda: len(load_file(path)))[0] for _ in range(5))
    seconds |= {LINK: contenders.link_seconds(count), "load_file alone": mapping}
    yield Case(f"safetensors of {count / 1e9:.1f} GB", count, seconds, {LINK: 0.6, PYTORCH: 7})


def model(setup):
    gpu = _state_dict()
    host = {key: on_host(tensor) for key, tensor in gpu.items()}
    count = sum(tensor.nbytes for tensor in gpu.values())
    for name, state, device in (("on", host, "cuda"), ("off", gpu, "cpu")):
        seconds = setup.against(
            lambda state=state, device=device: pdt.to(state, device),
            lambda state=state, device=device: {key: it.to(device) for key, it in state.items()},
            gpu,
        )
        yield Case(f"State dict of {count / 1e9:.1f} GB {name} GPU", count, seconds, {PYTORCH: 4})


def _matrix(memory):
    return memory.view(torch.float32).view(16384, -1)


def gapped(setup):
    gpu, host = _matrix(setup.data.gpu)[:, ::3], _matrix(setup.data.host)[:, ::3]
    seconds = setup.against(lambda: pdt.to(gpu, "cpu"), gpu.cpu, gpu)
    yield Case("t[:, ::3] of 1 GiB from GPU", gpu.nbytes, seconds, {PYTORCH: 5})
    seconds = setup.against(lambda: pdt.to(host, "cuda"), host.cuda, gpu)
    yield Case("t[:, ::3] of 1 GiB to GPU", gpu.nbytes, seconds, {PYTORCH: 3})


def pack(setup):
    matrix = _matrix(setup.data.gpu)
    for name, view in (("t[:, ::3]", matrix[:, ::3]), ("t.T", matrix.T)):

        def ours(view=view):
            packed = torch.empty(view.shape, dtype=view.dtype, device="cuda")
            pdt.copyto(packed, view)
            return packed

        seconds = race({OURS: ours, PYTORCH: view.contiguous}, view, setup.effort)
        yield Case(f"Pack {name} of 1 GiB on GPU", view.nbytes, seconds, {PYTORCH: 1})


def scatter(setup):
    """Every third element of pinned memory, beside the same of pageable memory."""
    count, data = 48 * MIB, setup.data
    for size in (1, 4, 16, 32, 48, 64):
        gpu = data.gpu[:count].view(-1, size)
        pinned, pageable = (
            it[: 3 * count].view(-1, 3, size)[:, 0]
            for it in (data.other_pinned, torch.zeros(3 * count, dtype=torch.uint8))
        )
        movers = {
            OURS: copying(pdt.copyto, pinned, gpu),
            PAGEABLE: copying(pdt.copyto, pageable, gpu),
        }
        seconds = race(movers, gpu, setup.effort, reset=pinned.zero_)
        yield Case(f"Scatter runs of {size} B into pinned", count, seconds, {PAGEABLE: 1})


def linear(setup):
    """A large move must take at most a quarter longer per byte than a smaller one."""
    few_runs, scaled = Effort(0.05, 3), "the smaller, scaled up"

    def timed(move, expected):
        return race({OURS: move}, expected, few_runs)[OURS]

    free = torch.cuda.mem_get_info()[0]
    gibs = 16 if setup.effort.slow_peers and free > 60 * GIB else 4
    gpu = random_bytes(gibs * GIB)
    host = pdt.to(gpu, "cpu")
    for name, source, device, route in (
        ("staged", gpu, "cuda", "staged"),
        ("to GPU", host, "cuda", "auto"),
        ("to host", gpu, "cpu", "auto"),
    ):
        small, large = (
            timed(lambda a=source[:count], b=device, c=route: pdt.to(a, b, route=c), gpu[:count])
            for count in (GIB, gibs * GIB)
        )
        seconds = {OURS: large, scaled: small * gibs}
        yield Case(f"Linear from 1 to {gibs} GiB, {name}", gpu.nbytes, seconds, {scaled: 0.8})
    rows, sources = setup.data.rows(20000, 16 * KIB)
    small, large = (
        timed(lambda a=sources[:count]: pdt.to(a, "cuda"), rows[:count]) for count in (2000, 20000)
    )
    seconds = {OURS: large, scaled: small * 10}
    yield Case("Linear from 2,000 to 20,000 tensors", rows.nbytes, seconds, {scaled: 0.8})


# `model` leaves a hole in the heap, from which a later row would get recycled pages, not new ones.
TABLE = [staged, upload, existing, download, raw, gapped, pack, scatter, checkpoint, model]
