from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from vltrain.engine.scheduler import Scheduler, blocks_for, slots_of


@dataclass(eq=False)
class Job:
    """All that the scheduler reads of a request."""

    length: int
    final_length: int
    cached: int = 0
    blocks: list = field(default_factory=list)


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 40)), min_size=1, max_size=8),
    st.integers(0, 8),
    st.integers(1, 5),
    st.integers(1, 50),
)
def test_every_request_finishes_within_the_limits(sizes, spare_blocks, max_requests, max_tokens):
    jobs = [Job(prompt, prompt + answer) for prompt, answer in sizes]
    blocks = max(blocks_for(job.final_length) for job in jobs) + spare_blocks
    scheduler, pool = Scheduler(blocks, max_requests, max_tokens), {}
    for job in jobs:
        scheduler.add(job)
    for _ in range(20_000):
        if not scheduler.busy:
            break
        step = scheduler.schedule()
        assert 0 < len(step) <= max_requests and sum(count for _, count in step) <= max_tokens
        for job, count in step:
            slots = slots_of(job, job.cached + count).tolist()
            assert count > 0 and [pool[slot] for slot in slots[: job.cached]] == [(job, i) for i in range(job.cached)]
            pool.update({slot: (job, index) for index, slot in enumerate(slots)})
            job.cached += count
            job.length += job.cached == job.length
            if job.length == job.final_length:
                scheduler.remove(job)
    assert all(job.length == job.final_length for job in jobs)
    assert sorted(scheduler.free) == list(range(blocks))
