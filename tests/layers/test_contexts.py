import torch

from vltrain.layers.contexts import PagedContext
from vltrain.layers.kv_cache import KVCache, KVSpec


def test_a_shared_prefix_is_never_copied_out_all_at_once():
    pages = [[*range(6), 6 + index] for index in range(9)]
    cache = KVCache({0: KVSpec(2, 8)}, 60, torch.float32, torch.device("cpu"))
    context = PagedContext.of(cache, pages, 4, [24] * 9, [2] * 9)
    copied = [len(call.slots) for _, call in context.calls]
    assert sum(copied) == 9 * 26 and max(copied) <= 60
