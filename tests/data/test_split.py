"""Which records are held out, against plain sets and brute force."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vltrain import UserError
from vltrain.data.sampling import in_sample_order
from vltrain.data.split import Keys, SplitHistory, groups_of, hold_out

RECORDS = st.lists(st.sets(st.integers(-12, 12), min_size=1, max_size=2), min_size=1, max_size=16)
SEEDS = st.integers(0, 2**40)


def keys_of(records):
    pairs = np.array([(index, key) for index, own in enumerate(records) for key in own], np.int64).reshape(-1, 2)
    return Keys(*pairs.T)


def plain_groups(records):
    groups = []
    for index, own in enumerate(records):
        linked = [group for group in groups if any(own & records[other] for other in group)]
        groups = [*(group for group in groups if group not in linked), {index}.union(*linked)]
    return groups


def held(records, wanted, seed=0, earlier=None, parts=None):
    parts = np.array(parts or [0] * len(records))
    return set(np.flatnonzero(hold_out(keys_of(records), parts, wanted, earlier or SplitHistory.first(seed))).tolist())


def after(earlier, records, held_out):
    """As the next run reads it."""
    splits = ([own for index, own in enumerate(records) if (index in held_out) == is_held] for is_held in (False, True))
    return SplitHistory.of(earlier.after(*(keys_of(own).values for own in splits)).stored())


@given(RECORDS, st.integers(1, 16), SEEDS)
def test_whole_groups_are_held_out_as_near_to_the_size_as_they_allow(records, wanted, seed):
    groups, found = plain_groups(records), held(records, wanted, seed)
    assert all(group <= found or not group & found for group in groups)
    sums = {sum(map(len, each)) for count in range(1, len(groups)) for each in combinations(groups, count)}
    if sums:
        assert len(found) in sums and abs(len(found) - wanted) == min(abs(each - wanted) for each in sums)
    else:
        assert not found


@given(RECORDS, st.integers(1, 16), SEEDS, st.randoms())
def test_the_order_of_the_records_has_no_say(records, wanted, seed, random):
    order = random.sample(range(len(records)), len(records))
    assert {order[index] for index in held([records[each] for each in order], wanted, seed)} == held(
        records, wanted, seed
    )


@settings(max_examples=25)
@given(st.lists(st.tuples(RECORDS, st.integers(0, 6), SEEDS), min_size=2, max_size=3), st.booleans())
def test_no_later_run_holds_out_what_was_trained_on(days, keeps_rows):
    history, records, trained, kept = SplitHistory.first(days[0][2]), [], set(), set()
    for new, wanted, seed in days:
        records = [*new, *records] if keeps_rows else new
        found = held(records, wanted, seed, history)
        for group in plain_groups(records):
            own = set().union(*(records[index] for index in group))
            assert not group & found if own & trained else group <= found or not own & kept
        trained = trained.union(*(own for index, own in enumerate(records) if index not in found))
        kept = kept.union(*(records[index] for index in found)) - trained
        history = after(history, records, found)
        assert held(records, wanted, seed + 1, history) == found == held(records, 0, 0, history)  # resuming, and `eval`


@settings(max_examples=25)
@given(st.lists(st.tuples(RECORDS, st.integers(0, 6), st.booleans()), min_size=3, max_size=4), SEEDS)
def test_nor_does_one_that_knows_only_the_cut_off(days, seed):
    history, trained = SplitHistory.first(seed), set()
    for records, wanted, has_left_its_run in days:
        found = held(records, wanted, earlier=history)
        assert not any(records[index] & trained for index in found)
        trained = trained.union(*(own for index, own in enumerate(records) if index not in found))
        history = after(history, records, found)
        history = SplitHistory.of(history.handed_on()) if has_left_its_run else history


@given(RECORDS, st.integers(1, 16), st.data())
def test_each_part_of_a_mixture_keeps_records_to_train_on(records, wanted, data):
    parts = sorted(data.draw(st.lists(st.integers(0, 2), min_size=len(records), max_size=len(records))))
    found = held(records, wanted, parts=parts)
    assert {part for index, part in enumerate(parts) if index not in found} == set(parts)


def test_each_group_is_as_likely_as_another_whatever_its_number_of_images():
    records = [{10 * index + each for each in range(1 + index % 2 * 8)} for index in range(20)]
    counts = np.bincount([index for seed in range(400) for index in held(records, 5, seed)], minlength=20)
    assert counts.min() > 65 and counts.max() < 135  # four standard deviations around 100


def test_a_long_chain_is_one_group():
    order = np.random.default_rng(0).permutation(50_000)
    chain = Keys(np.repeat(order, 2), np.repeat(np.arange(50_001), 2)[1:-1])
    assert not groups_of(chain, 50_000).any()


@pytest.mark.full
def test_the_trained_keys_outlast_a_larger_filter():
    first, second = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 1_100_000))
    history = SplitHistory.first(0).after(first[:100], first[100:110]).after(second, first[:0])
    assert len(history.trained) == 1 << 23 and history.were_trained(np.append(first[:100], second)).all()
    assert history.were_held_out(first[100:110]).all() and history.were_trained(first[110:]).mean() < 0.23


@pytest.mark.parametrize("stored", [{"seed": "x"}, {"held_out": "AA=="}, {"trained": "eJw="}, {"cut_off": None}])
def test_a_damaged_history_is_refused(stored):
    with pytest.raises(UserError, match="damaged"):
        SplitHistory.of(after(SplitHistory.first(0), [{1}], ()).stored() | stored)


def test_a_mixture_s_sample_follows_its_weights_and_makes_up_for_a_small_part():
    parts = [(lambda: "a" * 500, 3), (lambda: "b" * 500, 1), (lambda: "cc", 5), (lambda: "d" * 500, 1e-9)]
    order = "".join(in_sample_order(parts, 43))
    assert order[:43] == "a" * 30 + "b" * 10 + "ccd" and len(order) == 1502
