from unittest.mock import patch

import numpy as np
import pytest
import torch

from vltrain.layers import contexts
from vltrain.ops.attention import packed_attention


def as_flash(q, k, v, queries, keys, **settings):
    return packed_attention(q, k, v, queries.offsets.diff().tolist(), keys.offsets.diff().tolist(), **settings)


@pytest.mark.parametrize("lays_out_for_flash", [False, True])
def test_a_shared_prefix_is_never_copied_out_all_at_once(lays_out_for_flash):
    torch.manual_seed(0)
    pool, (q, k, v) = torch.randn(1, 2, 60, 2, 8), torch.randn(3, 9, 2, 8)
    slots = [np.append(np.arange(25), 50 + index) for index in range(9)]
    with patch.multiple(contexts, flash_serves=lambda *_: lays_out_for_flash, flash_attention=as_flash):
        context = contexts.PagedContext(pool, slots, [1] * 9)
        output = context.attend(q, k, v, layer=0, scale=1.0, window=None)
    copied = [call.slots.numel() for call in context.calls] + [len(call[1]) for call in context.flash_calls]
    assert len(copied) > 1 and max(copied) <= 2 * 60
    keys, values = pool[0][:, np.stack(slots)]
    expected = torch.einsum("bhl,blhd->bhd", torch.einsum("bhd,blhd->bhl", q, keys).softmax(-1), values)
    torch.testing.assert_close(output, expected)
