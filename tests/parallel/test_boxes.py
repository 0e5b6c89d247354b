import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from vltrain.parallel.boxes import Box, boxes_of_range

SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=3)


@given(SHAPES, st.data())
def test_a_range_s_boxes_hold_its_elements_in_order(shape, data):
    numbered = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, numbered.numel())) for _ in range(2))
    boxes = list(boxes_of_range(shape, start, stop))
    assert [number for box in boxes for number in numbered[box.slices].flatten().tolist()] == list(range(start, stop))
    assert len(boxes) < 2 * len(shape)


@given(st.data())
def test_an_overlap_is_the_same_elements_from_either_side(data):
    numbered, pair = torch.arange(100).view(10, 10), st.tuples(st.integers(0, 5), st.integers(0, 5))
    first, second = (Box(data.draw(pair), data.draw(pair)) for _ in range(2))
    shared = first.overlap(second)
    expected = set(numbered[first.slices].flatten().tolist()) & set(numbered[second.slices].flatten().tolist())
    for box in (first, second):
        assert set(numbered[box.slices][shared.within(box).slices].flatten().tolist()) == expected
