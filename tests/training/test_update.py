"""No layout changes the update: each one equals a plain torch loop over transformers."""

from functools import cache
from unittest.mock import patch

import pytest

from tests.support.models.tiny import MODELS, VISION_MODELS, conversations_for
from tests.support.runs import FULL, LORA, assert_same_update, plain_loop, recipe_for, run, run_each
from tests.support.samples import chat, noise, write_records
from vltrain.data.plan import fill_bins, share_out
from vltrain.training.batching.cost import patch_cost
from vltrain.training.starting.preparation import open_model, prepare

# Answers of 1 to 99 tokens. The one record with images outweighs all others together.
RECORDS = [
    chat([noise(64, 64), "and", noise(50, 30, 1), "What are they?"], "noise"),
    chat(["Short?"], "x"),
    chat(["Long?"], "q" * 99),
    chat(["Some?"], "some words"),
    chat(["More?"], "more words than before"),
]
UNEVEN = {"micro_batch_tokens": 70}
LAYOUTS = {
    "one batch": (1, {}),
    "uneven micro-batches": (1, UNEVEN),
    "two ranks": (2, UNEVEN),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "train.jsonl", RECORDS)


@pytest.fixture(scope="module")
def expected(tiny, data, tmp_path_factory):
    @cache
    def of(mode):
        if mode == "full":
            return plain_loop(tiny("idefics3"), RECORDS)
        # A run that doesn't move gives PEFT our initial factors.
        still = recipe_for(tiny("idefics3"), data, tmp_path_factory.mktemp("still"), tune=LORA, train={"lr": 0})
        return plain_loop(tiny("idefics3"), RECORDS, run(still).adapter)

    return of


@pytest.fixture
def check(tiny, data, expected, tmp_path):
    def check(mode, ranks, **sections):
        recipe = recipe_for(tiny("idefics3"), data, tmp_path, tune=FULL if mode == "full" else LORA, **sections)
        assert_same_update(run(recipe, ranks), tiny("idefics3"), expected(mode))

    return check


def test_the_two_ranks_differ_in_images_and_in_micro_batches(tiny, data, tmp_path):
    recipe = recipe_for(tiny("idefics3"), data, tmp_path, tune=FULL)
    dataset, per_patch = prepare(recipe, open_model(recipe)).train, patch_cost(open_model(recipe).config, recipe)
    shares = share_out(
        [tokens + patches * per_patch for tokens, patches in zip(dataset.lengths, dataset.patches, strict=True)], 2
    )
    assert [any(dataset.patches[index] for index in share) for share in shares] == [True, False]
    assert [len(fill_bins([dataset.lengths[index] for index in share], 70)) for share in shares] == [1, 3]


@pytest.mark.full_except("1-one batch", "3-uneven micro-batches", "2-two ranks")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_full_tuning(check, zero, layout):
    ranks, settings = LAYOUTS[layout]
    check("full", ranks, train=settings, parallel={"zero": zero})


@pytest.mark.full_except("2")
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_norms_taken_in_pieces(check, zero):
    with patch("vltrain.training.distributed.zero.norm_piece", return_value=1001) as piece:
        check("full", 1, parallel={"zero": zero})
    assert piece.called


def test_a_lone_rank_reduces_no_gradient(check):
    reduction = "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer.allreduce_bucket"
    with patch(reduction, side_effect=AssertionError):
        check("full", 1, train=UNEVEN)


@pytest.mark.full
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_lora_on_two_ranks(check, zero):
    check("lora", 2, train=UNEVEN, parallel={"zero": zero})


@pytest.mark.full_except("2")
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_optimizer_offload(check, zero):
    check("full", 2, train=UNEVEN, parallel={"zero": zero, "offload": True})


@pytest.mark.full_except("lora-3")
@pytest.mark.parametrize(("mode", "zero"), [("lora", 2), ("lora", 3), ("full", 3)])
def test_activation_checkpointing(check, mode, zero):
    """The tower's adapters get their gradients too."""
    check(mode, 2, train={**UNEVEN, "activation_checkpointing": True}, parallel={"zero": zero})


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in MODELS if name != "idefics3"])
def test_every_family_in_full_and_by_lora(tiny, tmp_path, name):
    """Gradients equal transformers', on two data-parallel ranks under ZeRO-3 and on two tensor-parallel ranks."""
    records, sees = conversations_for(name), name in VISION_MODELS
    data = write_records(tmp_path / "train.jsonl", records)
    tunes = {"full": FULL if sees else {"language": "full"}, "lora": LORA if sees else {"lora": LORA["lora"]}}
    layouts = [{"zero": 3}, {"tensor": 2}]
    recipes = [
        recipe_for(
            tiny(name),
            data,
            tmp_path / f"{mode}{number}",
            tune=tune,
            parallel=layout,
            train={"activation_checkpointing": mode == "lora"},
        )
        for mode, tune in tunes.items()
        for number, layout in enumerate(layouts)
    ]
    still = run(recipe_for(tiny(name), data, tmp_path / "still", tune=tunes["lora"], train={"lr": 0}))
    expected = [plain_loop(tiny(name), records), plain_loop(tiny(name), records, still.adapter)]
    for number, finished in enumerate(run_each(recipes, 2)):
        assert_same_update(finished, tiny(name), expected[number // 2])
