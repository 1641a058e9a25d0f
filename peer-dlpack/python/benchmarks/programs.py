"""Unmodified PyTorch programs, stock against `install()`."""

import tempfile

import torch
from contenders import OURS, PYTORCH
from measure import Effort, race
from rows import Case

import peer_dlpack.torch as pdt

# Random weights in bfloat16: four layers of Llama 2 7B, in 39 tensors, and TinyLlama, in 201.
MODELS = {
    "Wide": (4096, 11008, 4, 32, 32, 32000),
    "Deep": (2048, 5632, 22, 32, 4, 32000),
}
FIELDS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "vocab_size"
)


def against_stock(program, expected, effort):
    def installed():
        pdt.install()
        try:
            return program()
        finally:
            pdt.uninstall()

    return race({OURS: installed, PYTORCH: program}, expected, effort)


@torch.no_grad()
def programs(setup):
    for name, shape in MODELS.items():
        yield from _with_model(name, dict(zip(FIELDS.split(), shape, strict=True)))


def _with_model(name, shape):
    import accelerate
    import transformers

    transformers.logging.disable_progress_bar()
    loader, few_runs = transformers.AutoModelForCausalLM, Effort(0.8, 5)
    with torch.device("cuda"):
        model = loader.from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16).eval()
    weights = list(model.parameters())
    count = sum(it.nbytes for it in weights)
    token = torch.randint(1000, (1, 1), device="cuda")
    logits = model(token).logits

    seconds = against_stock(lambda: model(token).logits, logits, Effort(1.0))
    yield Case(f"{name}: one token, resident", count, seconds, {PYTORCH: 0.95})

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)

        def load():
            return list(loader.from_pretrained(folder, device_map="cuda").parameters())

        seconds = against_stock(load, weights, few_runs)
    yield Case(f"{name}: from_pretrained", count, seconds, {PYTORCH: 3.5})

    wide, side = [it.float().cpu() for it in weights], torch.cuda.Stream()

    def cast():
        with torch.cuda.stream(side):
            empty = (torch.empty_like(it, dtype=torch.half, device="cuda") for it in wide)
            return [dst.copy_(it, non_blocking=True) for dst, it in zip(empty, wide, strict=True)]

    seconds = against_stock(cast, [it.half() for it in weights], few_runs)
    wide.clear()
    yield Case(f"{name}: float32 weights cast to half", 2 * count, seconds, {PYTORCH: 4})

    accelerate.cpu_offload(model.cpu(), torch.device("cuda", torch.cuda.current_device()))
    seconds = against_stock(lambda: model(token).logits, logits, few_runs)
    yield Case(f"{name}: cpu_offload, a forward pass", count, seconds, {PYTORCH: 3.5})
