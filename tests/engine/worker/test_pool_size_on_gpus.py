"""The KV pool's size on simulated GPUs, which count every byte and run out of memory as a card does."""

import pytest

from tests.support.samples import chat, noise
from tests.support.simulated.host import simulated_gpu
from tests.support.simulated.serving import Server, serve_on_simulated_gpus
from vltrain.errors import UserError

MB = 1 << 20
MANY = {"max_num_seqs": 64}  # more than the cards have room for


def test_the_pool_takes_what_the_largest_pass_leaves_of_its_share(tiny):
    options = {**MANY, "gpu_memory_utilization": 0.6, "enforce_eager": True, "max_num_batched_tokens": 128}
    with simulated_gpu(4 * MB) as card:
        server = Server(tiny("qwen3_vl"), options)
        idle = card.peak = card.allocated
        largest = [(chat([noise(64, 64, seed)]), {"max_tokens": 2, "prompt_logprobs": 1}) for seed in range(2)]
        server.answers(largest)
    working, share = server.rank.worker.working_bytes, 0.6 * card.capacity
    assert 0.9 * working < card.peak - idle <= working
    # Attention may copy one layer out of the pool, of the two that it holds.
    assert idle + working + server.runner.kv_cache.nbytes / 2 == pytest.approx(share, rel=0.01)


def test_all_ranks_take_the_pool_of_the_fullest_card(tiny):
    def blocks(*capacities):
        _, runners = serve_on_simulated_gpus(tiny("qwen3"), {**MANY, "tensor_parallel_size": 2}, id, capacities)
        return [runner.blocks for runner in runners]

    first, second = blocks(100 * MB, 2 * MB)
    assert first == second and first * 16 * 2 * 2 * 16 * 4 < 2 * MB  # tokens, layers, K and V, head size, float32


@pytest.mark.parametrize(
    ("capacity", "options", "message"),
    [
        (MB // 2, {}, "doesn't fit the GPU"),
        (2 * MB, {"gpu_memory_utilization": 0.2}, "no memory is left for the KV cache"),
        (2 * MB, {"kv_cache_tokens": 10_000}, "but memory holds"),
    ],
)
def test_what_does_not_fit_is_refused(tiny, capacity, options, message):
    with simulated_gpu(capacity), pytest.raises(UserError, match=message):
        Server(tiny("qwen3"), options)
