"""Under the real DeepSpeed engine: the weights that a rank gathers, the precision of its sums, and its waits."""

from functools import cache
from unittest.mock import MagicMock, patch

import deepspeed
import pytest
import torch
import transformers as hf
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import tiny as tiny_models
from tests.support.ranks import run_ranks
from tests.support.runs import FULL, LORA, column, recipe_for
from tests.support.samples import chat, noise, write_records
from vltrain.ops.experts import grouped_linear
from vltrain.ops.linear import Factors, linear
from vltrain.parallel.collectives import sum_gradients
from vltrain.parallel.mesh import Group
from vltrain.training.batching.accumulation import Accumulator
from vltrain.training.job import open_job

LAYERS = 20
RECORDS = [chat([noise(64, 40), "What is it?"], "noise"), chat(["Long?"], "q" * 40), chat(["Some?"], "some words")]


def fit(recipe):
    with open_job(recipe) as job:
        job.fit()
    return job.run


@pytest.fixture(scope="module")
def deep(tiny, tmp_path_factory):
    """A tiny model with 20 layers, in its tower too, and wide enough that ZeRO-3 divides its projections."""

    @cache
    def deep(name):
        config, folder = hf.AutoConfig.from_pretrained(tiny(name)), tmp_path_factory.mktemp("deep")
        values, sees = config.to_dict(), name in tiny_models.VISION_MODELS
        text = values.get("text_config", values)
        text.update(num_hidden_layers=LAYERS, **({"layer_types": None} if "layer_types" in text else {}))
        if sees:
            values["vision_config"].update(depth=LAYERS, hidden_size=64, intermediate_size=96)
        kind = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
        torch.manual_seed(0)
        kind.from_config(type(config)(**values)).save_pretrained(folder)
        hf.AutoProcessor.from_pretrained(tiny(name)).save_pretrained(folder)
        return folder, write_records(folder / "train.jsonl", RECORDS[not sees :])

    return deep


def fit_and_watch_gathered(recipe):
    """Also gives the largest share of its divided weights that this rank held at once, gathered or on their way."""
    real, shares = Accumulator._passes, []

    def passes(self, *arguments):
        divided = [each for each in self.zero.model.parameters() if hasattr(each, "ds_id")]
        backend, storages = deepspeed.comm.comm.cdb, {}

        def look(*_):
            # DeepSpeed's status doesn't show a storage that some view keeps alive.
            storages.update({StorageWeakRef(each.untyped_storage()): each.numel() for each in divided if each.numel()})
            for gone in [each for each in storages if each.expired()]:
                del storages[gone]
            coming = sum(
                each.ds_numel for each in divided if each.ds_status == ZeroParamStatus.INFLIGHT and not each.numel()
            )
            shares.append((sum(storages.values()) + coming) / sum(each.ds_numel for each in divided))

        def gather(gather=backend.all_gather_into_tensor, **call):
            look()
            return gather(**call)

        with patch.object(backend, "all_gather_into_tensor", gather), register_module_forward_hook(look):
            return real(self, *arguments)

    with patch.object(Accumulator, "_passes", passes):
        return fit(recipe), max(shares)


def peak_case(name, tune, recompute, ranks=2, marks=(pytest.mark.full,), **parallel):
    mode = "/".join(value for value in tune.values() if isinstance(value, str))
    return pytest.param(name, tune, recompute, ranks, parallel, marks=marks, id=f"{name} {mode} {recompute} {parallel}")


@pytest.mark.parametrize(
    ("name", "tune", "recompute", "ranks", "parallel"),
    [
        peak_case("qwen3", {"language": "lora"}, True, marks=()),
        *(
            peak_case(name, {"language": mode}, recompute)
            for name in ("qwen3", "qwen2_moe")
            for mode in ("lora", "full")
            for recompute in (True, 7, False)
            if (name, mode, recompute) != ("qwen3", "lora", True)
        ),
        peak_case("qwen3", {"language": "lora"}, True, 4, tensor=2),
        peak_case("qwen2_moe", {"language": "lora"}, True, 4, expert=2),
        *(peak_case("qwen3_vl_moe", tune, recompute) for tune in (LORA, FULL) for recompute in (True, False)),
        peak_case("qwen3_vl_moe", {"vision": "lora", "language": "frozen"}, True),
        peak_case("qwen3_vl_moe", LORA, True, 4, tensor=2),
    ],
)
def test_stage_3_holds_a_few_layers_at_once(deep, tmp_path, name, tune, recompute, ranks, parallel):
    settings = {"steps": 3, "activation_checkpointing": recompute}  # it prefetches from the third pass on
    divided = recipe_for(*deep(name), tmp_path / "divided", tune=tune, train=settings, parallel={"zero": 3, **parallel})
    results = run_ranks(ranks, fit_and_watch_gathered, divided)
    alone = fit(recipe_for(*deep(name), tmp_path / "alone", tune=tune, train={"steps": 3}))
    print(f"gathered at most: {[round(share, 3) for _, share in results]}")
    assert all(1 / (3 * LAYERS) < share <= 0.3 for _, share in results)
    for key in ("loss", "grad_norm"):
        assert column(results[0][0], key) == pytest.approx(column(alone, key), rel=1e-4)


@pytest.mark.parametrize("ends", [None, torch.tensor([2, 5], dtype=torch.int32)], ids=["dense", "experts"])
def test_backward_keeps_no_factor_that_stage_3_has_released_on_a_tensor_rank(ends):
    stack = () if ends is None else (2,)
    x, weight = torch.ones(5, 8, requires_grad=True), torch.ones(*stack, 6, 8)
    a, b = (torch.nn.Parameter(torch.ones(*stack, *shape)) for shape in [(4, 8), (6, 4)])
    factors = Factors(*(sum_gradients(each, Group(0, 2)) for each in (a, b)), [6], 1.0)
    y = linear(x, weight, None, factors) if ends is None else grouped_linear(x, weight, ends, factors)
    del factors
    storages = [StorageWeakRef(each.untyped_storage()) for each in (a, b)]
    a.data = b.data = torch.empty(0)  # as DeepSpeed does it
    assert y.requires_grad and all(each.expired() for each in storages)


def fit_each(recipes):
    return [column(fit(recipe), "grad_norm") for recipe in recipes]


@pytest.mark.parametrize(
    ("dtype", "ranks", "offload"),
    [
        ("bfloat16", 1, False),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("bfloat16", 2, False), ("bfloat16", 2, True), ("float16", 2, False), ("float16", 1, True)]
        ),
    ],
)
def test_every_stage_sums_gradients_in_float32(tiny, tmp_path, dtype, ranks, offload):
    """A step of many copies of a record has that record's gradient. Sums in 16 bits miss it by ten times the limit."""

    def recipe(copies, zero):
        data = write_records(tmp_path / f"{copies}.jsonl", [RECORDS[2]] * copies)
        settings = {"steps": 1, "batch_size": copies, "micro_batch_tokens": 1, "dtype": dtype}
        parallel = {"zero": zero, "offload": offload}
        return recipe_for(tiny("qwen3"), data, tmp_path / f"{copies}-{zero}", train=settings, parallel=parallel)

    recipes = [recipe(ranks, 2), *(recipe(32 * ranks, zero) for zero in (1, 2, 3))]
    with patch("vltrain.training.guards.FIRST_LOSS_SCALE", 2.0**10):
        once, *summed = fit_each(recipes) if ranks == 1 else run_ranks(ranks, fit_each, recipes)[0]
    assert summed == [pytest.approx(once, rel=2e-5)] * 3


class ValuesRead(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            self.waits.append(str(func))
        return func(*args, **(kwargs or {}))


def fit_and_count_waits(recipe):
    """In the passes of step 4, with DeepSpeed told that its device has streams and runs behind the host."""
    real, waits, accelerator = Accumulator._passes, [], deepspeed.get_accelerator()

    def stream(*_, **__):
        return MagicMock(synchronize=lambda: waits.append("stream"))

    def passes(self, step, *rest):
        waits.clear()
        with ValuesRead(waits):
            accumulated = real(self, step, *rest)
        counted.append((step.micro_batches, list(waits)))
        return accumulated

    counted, facts = [], dict.fromkeys(["is_synchronized_device", "resolves_data_dependency"], lambda: False)
    streams = {"Stream": stream, "Event": MagicMock, "current_stream": stream, "default_stream": stream}
    with (
        patch.object(Accumulator, "_passes", passes),
        patch.multiple(type(accelerator), synchronize=lambda *_: waits.append("device"), **streams),
        patch.multiple(accelerator, **facts),
        patch.object(torch.Tensor, "record_stream", lambda *_: None),
    ):
        fit(recipe)
    return counted[-1]


@pytest.mark.full_except("3")
@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for the device")
@pytest.mark.parametrize("zero", [pytest.param(1, marks=pytest.mark.full), 2, 3])
def test_no_micro_batch_waits_for_the_device(tiny, tmp_path, zero):
    data, settings = write_records(tmp_path / "train.jsonl", RECORDS), {"steps": 4, "micro_batch_tokens": 1}
    recipe = recipe_for(tiny("qwen3_vl_moe"), data, tmp_path / "run", train=settings, parallel={"zero": zero})
    assert run_ranks(2, fit_and_count_waits, recipe) == [(2, [])] * 2
