from collections import deque
from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from vltrain.engine.core.block_pool import BLOCK_TOKENS, blocks_for
from vltrain.engine.core.scheduler import MAX_SCORED_TOKENS, Scheduler
from vltrain.ops.layouts import slots_of


@dataclass(eq=False)
class Job:
    """All that the scheduler reads of a request. Jobs of one `kind` agree on their first `common` tokens."""

    length: int
    final_length: int
    kind: int = 0
    common: int = 0
    cached: int = 0
    blocks: list = field(default_factory=list)
    started: float | None = None
    unscored: range = range(0)

    def prefix(self, index):
        return (self.kind if index < self.common else self, index)

    def block_keys(self, count):
        return [self.prefix(block * BLOCK_TOKENS - 1) for block in range(1, count + 1)]


@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 40), st.integers(0, 1), st.integers(0, 70)), min_size=1, max_size=8
    ),
    *(st.integers(0, 8), st.integers(1, 5), st.integers(1, 50), st.integers(1, 3)),
)
def test_every_request_finishes_within_the_limits(sizes, spare_blocks, max_requests, max_tokens, stages):
    jobs = [Job(prompt, prompt + answer, *sharing) for prompt, answer, *sharing in sizes]
    blocks = max(blocks_for(job.final_length) for job in jobs) + spare_blocks
    scheduler, pool, under_way = Scheduler(blocks, max_requests, max_tokens, stages), {}, deque()
    for job in jobs:
        scheduler.add(job)
    for _ in range(20_000):
        if not scheduler.busy:
            break
        step = scheduler.schedule()
        assert step or under_way
        assert len(scheduler.running) <= max_requests and sum(stop - start for _, start, stop in step) <= max_tokens
        for job, start, stop in step:
            assert start < stop
            pool.update(
                zip(slots_of(job.blocks, BLOCK_TOKENS, start, stop), map(job.prefix, range(start, stop)), strict=True)
            )
        for job, _, stop in step:
            assert [pool[slot] for slot in slots_of(job.blocks, BLOCK_TOKENS, 0, stop)] == list(
                map(job.prefix, range(stop))
            )
        under_way += [[(job, stop) for job, _, stop in step]] if step else []
        for job, stop in under_way.popleft() if len(under_way) == stages or not step else ():
            if stop == job.length < job.final_length:
                job.length += 1
                if job.length == job.final_length:
                    scheduler.remove(job)
    assert all(job.length == job.final_length for job in jobs)
    assert scheduler.blocks.held == 0 and sorted(scheduler.blocks.take(blocks)) == list(range(blocks))


def test_prefill_and_decode_share_a_step():
    scheduler, first, second = Scheduler(10, 4, 20), Job(5, 9), Job(50, 60)
    scheduler.add(first)
    scheduler.schedule()
    first.length += 1
    scheduler.add(second)
    assert scheduler.schedule() == [(first, 5, 6), (second, 0, 19)]


def test_a_scored_prompt_bounds_the_rows_of_logits():
    scheduler, jobs = Scheduler(200, 4, 4096), [Job(400, 401, unscored=range(399)) for _ in range(3)]
    for job in jobs:
        scheduler.add(job)
    assert sum(stop - start for _, start, stop in scheduler.schedule()) == MAX_SCORED_TOKENS
