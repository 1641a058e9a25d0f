"""Small offloaded modules. With the host as the device, the same code runs with no GPU."""

import copy
import re

import pytest
from torch_support import DEVICES, torch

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
