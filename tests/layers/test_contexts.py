import torch

from vltrain.layers.contexts import PagedContext


def test_a_shared_prefix_is_never_copied_out_all_at_once():
    pages = [[*range(6), 6 + index] for index in range(9)]
    context = PagedContext.of(torch.empty(1, 2, 60, 2, 8), pages, 4, [24] * 9, [2] * 9)
    copied = [len(call.slots) for _, call in context.calls]
    assert sum(copied) == 9 * 26 and max(copied) <= 60
