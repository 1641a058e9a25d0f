"""Offloaded weights, KV-cache blocks and pinned memory."""

import copy
import functools
import itertools
import statistics
import tempfile
from pathlib import Path

import torch
from contenders import LINK, OURS, PYTORCH, link_seconds
from measure import (
    GIB,
    KIB,
    MIB,
    Effort,
    beside_products,
    on_host,
    once,
    race,
    random_bytes,
    size_name,
)
from programs import FIELDS, MODELS
from rows import Case

import peer_dlpack as pd
import peer_dlpack.torch as pdt

FLOOR, ALLOWED = "max(compute, bytes / link)", "0.15 s per GiB"
TOKENS = {"link-bound": (1, 16), "balanced": (6, 2048), "compute-bound": (12, 2048)}


def double_buffer(model):
    """What people write by hand: each unit is pinned, and arrives while the one before it runs."""
    units = [model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head]
    flat = [torch.cat([it.view(-1) for it in unit.parameters()]) for unit in units]
    stores = [on_host(it, pinned=True) for it in flat]
    buffers = [torch.empty_like(max(flat, key=len)) for _ in range(2)]
    side, arrived = torch.cuda.Stream(), [torch.cuda.Event() for _ in range(2)]
    turns = itertools.count()

    def load(turn):
        store = stores[turn % len(units)]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            buffers[turn % 2][: len(store)].copy_(store, non_blocking=True)
            arrived[turn % 2].record()

    def before(unit, _):
        turn, start = next(turns), 0
        load(turn + 1)
        arrived[turn % 2].wait()
        for it in unit.parameters():
            it.data, start = (
                buffers[turn % 2][start:][: it.numel()].view(it.shape),
                start + it.numel(),
            )

    load(0)
    for unit in units:
        unit.register_forward_pre_hook(before)
    return model


def resident_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) * KIB


def set_up(name, model, budget=None, *, copies=0):
    """Offloads `model`, checks the memory that this takes, and gives the handle and its case.

    `copies` is 1 if the weights are mapped from a file, and so not yet in the process's memory.
    """
    count = sum(it.nbytes for it in model.parameters())
    on_gpu, in_ram = torch.cuda.memory_allocated(), resident_bytes()
    torch.cuda.reset_peak_memory_stats()
    seconds, handle = once(lambda: pdt.offload(model, "cuda", budget=budget))
    on_gpu, in_ram = torch.cuda.max_memory_allocated() - on_gpu, resident_bytes() - in_ram
    print(f"     {name}: {on_gpu / MIB:.0f} MiB of the GPU, and {in_ram / MIB:.0f} MiB more of RAM")
    if on_gpu > (budget or count / 4) or in_ram > count * (copies + 0.1):
        raise AssertionError("offload took too much memory")
    times = {OURS: seconds, ALLOWED: 0.15 * count / GIB}
    return handle, Case(f"Offload, {name}", count, times, {ALLOWED: 1})


@torch.no_grad()
def offload(setup):
    """Eight layers of Llama 2 7B, with random weights in bfloat16: 3.8 GB."""
    import accelerate
    import transformers

    transformers.logging.disable_progress_bar()
    shape = dict(zip(FIELDS.split(), MODELS["Wide"], strict=True)) | {"num_hidden_layers": 8}
    config, loader = transformers.LlamaConfig(**shape), transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        resident = loader.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        resident.save_pretrained(folder)
        mapped = loader.from_pretrained(folder)
        handle, case = set_up("set-up from a checkpoint", mapped, copies=1)
        yield case
        handle.remove()

    ours = copy.deepcopy(resident).cpu()
    models = {
        # First, so that it and not ours finds the GPU rested after accelerate's turn.
        "resident": resident,
        OURS: ours,
        "hand-written": double_buffer(copy.deepcopy(resident)),
        "accelerate": accelerate.cpu_offload(
            copy.deepcopy(resident).cpu(), torch.device("cuda", 0)
        ),
    }
    for budget, loads in ((None, TOKENS), (2 * GIB, ["link-bound"])):
        suffix = f" in {size_name(budget)}" if budget else ""
        handle, case = set_up(f"set-up{suffix}", ours, budget)
        yield case
        count = sum(it.nbytes for it in ours.parameters() if type(it) is not torch.nn.Parameter)
        for load in loads:
            ids = torch.randint(1000, TOKENS[load], device="cuda")
            passes = {name: functools.partial(logits, it, ids) for name, it in models.items()}
            seconds = race(passes, logits(resident, ids), Effort(0.7, 5))
            seconds[FLOOR] = max(seconds["resident"], link_seconds(count))
            yield Case(f"Offload, {load}{suffix}", count, seconds, {FLOOR: 0.9})
        handle.remove()


def logits(model, ids):
    return model(ids, use_cache=False).logits


def blocks(setup):
    """Random blocks of one cache into random places of another, of four times as many each."""
    pd.warm_up()
    for count, size in ((2000, 32 * KIB), (30000, 2 * KIB)):
        gpu = random_bytes(4 * count * size).view(-1, size)
        host = on_host(random_bytes(gpu.nbytes).view(-1, size), pinned=True)
        for way, dst, src in (("down", host, gpu), ("up", gpu, host)):
            yield from _swap(f"{count:,} blocks of {size_name(size)} {way}", dst, src, count)


def _swap(name, dst, src, count):
    to, of = (torch.randperm(len(dst))[:count] for _ in range(2))
    expected = torch.zeros_like(dst, device="cuda").index_copy_(0, to.cuda(), src[of].cuda())
    lists, stream = (to.tolist(), of.tolist()), torch.cuda.current_stream()

    def ours(*indices):
        pd.copy_blocks(dst, src, *indices, stream=stream)
        return dst

    def loop():
        for into, source in zip(*lists, strict=True):
            dst[into].copy_(src[source], non_blocking=True)
        return dst

    movers = {OURS: lambda: ours(to, of), "ours from lists": lambda: ours(*lists), PYTORCH: loop}
    seconds, moved = race(movers, expected, Effort(), reset=dst.zero_), count * src[0].nbytes
    seconds[LINK] = link_seconds(moved, is_upload=dst.is_cuda)
    is_small = src[0].nbytes < 32 * KIB
    yield Case(name, moved, seconds, {LINK: 0.6} if is_small else {PYTORCH: 4})
    del movers["ours from lists"]
    seconds = beside_products(movers, expected, dst.zero_)
    yield Case(f"{name}, busy", moved, seconds, {} if is_small else {PYTORCH: 2})


def pinned(setup):
    """Every allocation is kept, so that none comes from a cache."""
    makers = {
        OURS: lambda: torch.from_dlpack(pd.empty(GIB, "uint8", "cpu", pinned=True)),
        PYTORCH: lambda: torch.empty(GIB, dtype=torch.uint8, pin_memory=True),
    }
    torch._C._host_emptyCache()
    runs, data = (
        [{name: once(it) for name, it in makers.items()} for _ in range(5)],
        random_bytes(GIB),
    )
    memory = runs[0][OURS][1]
    if not (memory.is_pinned() and torch.equal(memory.copy_(data).cuda(), data)):
        raise AssertionError("the memory is not pinned, or gave wrong bytes")
    seconds = {name: statistics.median(it[name][0] for it in runs) for name in makers}
    del runs, memory
    pd.trim()
    torch._C._host_emptyCache()
    yield Case("Allocating 1 GiB pinned", GIB, seconds, {PYTORCH: 4})


ROWS = [offload, blocks, pinned]
