from hypothesis import given
from hypothesis import strategies as st

from vltrain.data.plan import Plan, Portion, Position, fill_bins, share_out
from vltrain.platform.chunks import fill_in_order

LENGTHS = st.lists(st.integers(1, 50), min_size=1, max_size=30)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 2**63 - 1), st.integers(0, 3))
def test_an_epoch_has_each_record_once(records, batch_size, seed, epoch):
    plan = Plan(records, batch_size, seed)
    steps = [plan.records_of(epoch * plan.steps_per_epoch + step + 1) for step in range(plan.steps_per_epoch)]
    assert sorted(index for step in steps for index in step) == list(range(records))
    assert all(len(step) == batch_size for step in steps[:-1])


def test_the_order_follows_the_seed_and_the_epoch():
    orders = [Plan(30, 30, seed).records_of(step) for seed, step in ((0, 1), (0, 2), (1, 1), (0, 1))]
    assert orders[0] == orders[3] and len(set(map(tuple, orders))) == 3


@given(LENGTHS, st.integers(1, 5))
def test_ranks_get_every_item_once_and_even_work(costs, ranks):
    shares = share_out(costs, ranks)
    assert sorted(item for share in shares for item in share) == list(range(len(costs)))
    loads = [sum(costs[item] for item in share) for share in shares]
    assert len(loads) == ranks and max(loads) - min(loads) <= max(costs)


@given(LENGTHS, st.integers(1, 80))
def test_bins_fit_and_no_two_could_be_one(lengths, capacity):
    bins = fill_bins(lengths, capacity)
    assert sorted(item for items in bins for item in items) == list(range(len(lengths)))
    loads = [sum(lengths[item] for item in items) for items in bins]
    assert all(load <= capacity or len(items) == 1 for load, items in zip(loads, bins, strict=True))
    assert len(bins) == 1 or sum(sorted(loads)[:2]) > capacity


@given(LENGTHS, st.integers(1, 80))
def test_runs_keep_the_order_and_fit(lengths, capacity):
    runs = [lengths[run] for run in fill_in_order(lengths, capacity)]
    assert [length for run in runs for length in run] == lengths
    assert all(sum(run) <= capacity or len(run) == 1 for run in runs)


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 10)), min_size=2, max_size=4), st.integers(0, 2**40))
def test_a_mixture_keeps_its_shares_and_repeats_evenly(parts, seed):
    total = sum(records for records, _ in parts)
    plan = Plan(total, total, seed, tuple(Portion(*part) for part in parts))
    epochs, first = [plan.records_of(step) for step in (1, 2, 3)], 0
    assert all(len(epoch) == total for epoch in epochs)
    for records, weight in parts:
        counts = [sum(epoch.count(index) for epoch in epochs) for index in range(first, first + records)]
        assert max(counts) - min(counts) <= 1 and sum(counts)
        assert abs(sum(counts) / 3 - total * weight / sum(each for _, each in parts)) <= len(parts)
        first += records


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 9), st.integers(0, 12), st.integers(1, 3))
def test_another_batch_size_goes_on_through_the_same_order(records, first_size, size, step, more):
    first = Plan(records, first_size, 7)
    second = Plan(records, size, 7, start=Position(step, first.drawn_after(step)))
    last = second.last_step(epochs := int(first.epochs_after(step)) + more)
    drawn = [index for each in range(1, last + 1) for index in (first if each <= step else second).records_of(each)]
    assert drawn == [index for epoch in range(epochs) for index in Plan(records, records, 7).records_of(epoch + 1)]


def test_a_part_of_an_epoch_is_that_share_of_its_steps():
    assert [Plan(59, 2, 0).last_step(epochs) for epochs in (1e-9, 0.1, 0.5, 0.99, 1, 2.25)] == [1, 3, 15, 30, 30, 68]
