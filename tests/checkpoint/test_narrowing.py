"""Casting to 16 bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vltrain.checkpoint.narrowing import narrowed

NARROW = (torch.bfloat16, torch.float16)


def weights(count=300_000):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)) * 0.1


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("published", NARROW)
@pytest.mark.parametrize("size", [-2e-5, 4e-6, 2e-4, 1e-2])
@pytest.mark.parametrize("is_alike", [False, True])
def test_an_update_of_any_size_is_kept_on_average(dtype, published, size, is_alike):
    """Adam's first steps move all weights alike."""
    base = weights().to(published).float()
    update = size * (torch.ones_like(base) if is_alike else weights().flip(0).abs() * 10)
    found = narrowed(base + update, dtype, "a").double() - base
    assert float(found.sum() / update.sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", NARROW)
def test_values_that_are_spread_evenly_go_to_the_nearest(dtype):
    assert torch.equal(narrowed(weights(), dtype, "a"), weights().to(dtype))


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=20), st.sampled_from(NARROW))
def test_each_value_goes_to_a_neighbour(numbers, dtype):
    values = torch.tensor([*numbers, *[1.00001] * 200])
    nearest, found = values.to(dtype), narrowed(values, dtype, "a")
    other = nearest.nextafter(torch.where(values > nearest, torch.inf, -torch.inf).to(dtype))
    assert ((found == nearest) | ((found == other) & (values != nearest) & nearest.isfinite() & other.isfinite())).all()
