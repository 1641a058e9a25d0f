"""Stock PyTorch against installed, and `Tensor.to` against ours: nothing observable may differ."""

import functools

import pytest
from copy_cases import (
    AWKWARD,
    CASTS,
    LAYOUTS,
    LEFT,
    SOURCE_LAYOUTS,
    assert_same_outcome,
    data,
    observe,
    random_case,
)
from torch_support import counting, installed, torch

import peer_dlpack as pd
from peer_dlpack.torch._install import rerouted

CASES = [*AWKWARD, *CASTS, *map(random_case, range(150))]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda it: it.name)


def stock(function, *arguments):
    # The first run spends the warnings that PyTorch gives only once.
    outcome = observe(function, *arguments)
    return observe(function, *arguments) if outcome[0][1] else outcome


def test_there_are_enough_awkward_cases():
    assert len({it.name for it in AWKWARD + CASTS}) == len(AWKWARD + CASTS) >= 150


@pytest.mark.gpu
@each_case
def test_between_the_host_and_a_gpu(case):
    for kind, here, there in (("upload", "cpu", "cuda"), ("download", "cuda", "cpu")):
        for non_blocking in (False, True):
            with counting() as moved:
                expected = stock(case.run, here, there, non_blocking)
            assert not moved
            with installed(), counting() as moved:
                actual = observe(case.run, here, there, non_blocking)
            assert_same_outcome(actual, expected)
            assert kind in moved or not case.is_taken, (kind, non_blocking)
            assert set(moved) <= {"upload", "download"}


@pytest.mark.gpu
@each_case
def test_between_gpus_with_one_standing_in_for_both(case):
    expected = stock(case.run, "cuda", "cuda", False)
    with counting() as moved:
        run = functools.partial(case.run, "cuda", "cuda", False)
        actual = observe(rerouted, run, "staged")
    assert_same_outcome(actual, expected)
    # Within a GPU, PyTorch copies lists with a kernel of its own.
    assert "staged" in moved or not case.is_taken or case.name == "foreach"


@pytest.mark.two_gpus
@pytest.mark.parametrize("route", ["auto", "staged"])
@each_case
def test_two_gpus(case, route, monkeypatch):
    """It fails where the link lies, as stock PyTorch is then wrong."""
    monkeypatch.setenv("PEER_DLPACK_ROUTE", route)
    expected = stock(case.run, "cuda:0", "cuda:1", True)
    with installed(), counting() as moved:
        actual = observe(case.run, "cuda:0", "cuda:1", True)
    assert_same_outcome(actual, expected)
    assert "staged" in moved or route == "auto" or not case.is_taken


VIEWS = LAYOUTS | SOURCE_LAYOUTS | LEFT
WAYS = [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")]
OPTIONS = [
    {},
    {"copy": True},
    {"dtype": torch.half},
    {"non_blocking": True},
    {"memory_format": torch.contiguous_format},
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("here", "there"),
    [("cpu", "cpu"), *(pytest.param(*way, marks=pytest.mark.gpu) for way in WAYS)],
)
def test_our_to_gives_what_tensor_to_does(view, here, there):
    def run(to, options):
        source = VIEWS[view](data(here))
        result = to(source, there, **options)
        return result is source or result

    def in_a_list(source, *arguments, **options):
        return pd.torch.to([source], *arguments, **options)[0]

    # PyTorch has no cast for these, and aborts on some.
    for options in OPTIONS[:2] if view in ("bits", "quantized") else OPTIONS:
        expected = stock(run, torch.Tensor.to, options)
        for to in (pd.torch.to, in_a_list):
            assert_same_outcome(observe(run, to, options), expected)
