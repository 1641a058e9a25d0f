"""Runs every Python block of the READMEs and of docs/."""

import re
import textwrap
from pathlib import Path

import pytest
from support import ON_GPU, need

import peer_dlpack as pd

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]


def blocks():
    for page in [*ROOT.glob("README.md"), PACKAGE / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
            code, line = textwrap.dedent(block[1]), text.count("\n", 0, block.start(1))
            marks = [pytest.mark.gpu] if re.search(r"\b(torch|cupy|jax)\b", code) else []
            if "cuda:1" in code and (marks or ON_GPU):
                marks = [pytest.mark.two_gpus]
            name = f"{page.relative_to(ROOT)}:{line}"
            yield pytest.param(page, "\n" * line + code, marks=marks, id=name)


@pytest.mark.parametrize(("page", "code"), list(blocks()))
def test_example(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "my-model" in code:
        transformers = need("transformers")
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("my-model")
    try:
        exec(compile(code, page, "exec"), {"__name__": "__main__"})
    finally:
        if "install()" in code:
            pd.torch.uninstall()
