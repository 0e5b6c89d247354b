"""The plan against a dry run of one rank of a large job: our real layers, on fake tensors and a fake process group."""

import os
import re
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.support.random_models import write_config
from tests.support.commands import call, write_recipe
from tests.support.models.tiny import MODELS, edited_copy
from tests.support.ranks import run_ranks
from tests.support.samples import chat, noise, write_records
from vltrain import Recipe
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.data.items import Item
from vltrain.data.packing import Segment
from vltrain.inputs.encoded import Span
from vltrain.models.batch import Media
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.parallel.mesh import Mesh
from vltrain.platform.allocations import PeakBytes
from vltrain.training.batching.example import Example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.distributed.zero import Zero
from vltrain.training.objective import Objective, Totals
from vltrain.training.preflight.sizing.activations import activation_bytes
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import plan_memory
from vltrain.training.preflight.sizing.records import Size, Steps
from vltrain.training.preflight.sizing.traffic import plan_traffic
from vltrain.training.preflight.tiny_model import TinyModelFolder
from vltrain.training.tasks.sft import Supervised
from vltrain.training.tuning.parameters import trainable_skeleton

RECORDS, LENGTH, GRID = 2, 2048, (32, 32)
SEVENTY_TWO = {
    **{"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "max_window_layers": 80},
    **{"num_attention_heads": 64, "num_key_value_heads": 8},
}


def micro_batch(sees):
    examples, patches = [], GRID[0] * GRID[1]
    for number in range(RECORDS):
        media = [Media(str(number), (GRID,), patches // 4, np.zeros((patches, 1176), np.float32))] * sees
        spans, rows = [Span(0, 0, 1, patches // 4)] * sees, np.arange(LENGTH // 2, LENGTH)
        segment = Segment(np.zeros(LENGTH, np.int64), np.zeros((3, LENGTH), np.int64), rows, 0, spans, media)
        examples.append(Example(number, Item([], [segment.tokens], [rows], False), [segment], rows))
    return MicroBatch.of(examples)


def counting_traffic(sent):
    """What a ring sends: all but the rank's own share, and that twice for an all-reduce."""

    def counted(kind, size):
        def collective(*arguments, group=None):
            ranks = dist.get_world_size(group or arguments[-1])
            sent[kind] += size(*arguments) * (ranks - 1) / ranks

        return collective

    return patch.multiple(
        dist,
        all_reduce=counted("tensor", lambda tensor, *_: 2 * tensor.nbytes),
        all_gather=counted("tensor", lambda pieces, *_: sum(piece.nbytes for piece in pieces)),
        reduce_scatter=counted("tensor", lambda _, pieces: sum(piece.nbytes for piece in pieces)),
        all_to_all_single=counted("expert", lambda _, tensor, *__: tensor.nbytes),
    )


def dry_run(recipe, ranks, recomputed):
    """Bytes of weights after the real start-up, of tensors at the peak of a micro-batch, and of traffic."""
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    layout, sent = recipe.parallel, Counter()
    skeleton = trainable_skeleton(ModelFolder(recipe.model), recipe, Mesh.over_world(layout.tensor, layout.expert))

    def blank(name):
        return torch.empty(skeleton.get_parameter(name).shape, dtype=torch.bfloat16)

    def equal_windows(_, grids, __):
        patches = len(grids) * GRID[0] * GRID[1]
        return torch.arange(patches), [64] * (patches // 64)

    def even_counts(outgoing, _):
        return [[RECORDS * LENGTH * skeleton.config.decoder.blocks[0].mlp.top_k // len(outgoing)] * len(outgoing)] * 2

    with PeakBytes() as start_up:
        zero = Zero(skeleton, recipe, torch.bfloat16, blank)
    del zero
    # Two results depend on values, which fake tensors lack: the routing, and the tower's windows of 64 patches.
    routing = patch("vltrain.parallel.dispatch._row_counts", even_counts)
    windows = patch("vltrain.models.tower._window_order", equal_windows)
    with FakeTensorMode(allow_non_fake_inputs=True), counting_traffic(sent), routing, windows:
        model = skeleton.copy()
        for name, parameter in skeleton.named_parameters():
            if model.set_parameter(name, blank(name), parameter.requires_grad).requires_grad:  # as ZeRO takes it away
                model.get_parameter(name).register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
        objective = Objective(MediaEncoder(model, FeatureCache(0), recompute=recomputed))
        with PeakBytes() as passes:
            micro = replace(micro_batch(bool(model.config.tower)), dropout_seed="0:1")
            sum(objective.sums(micro, Supervised(), Totals())).backward()
    return start_up.peak, passes.peak, sent


@pytest.mark.skipif(torch.cuda.is_available(), reason="DeepSpeed would put the weights on the GPU")
@pytest.mark.parametrize(
    ("name", "changes", "ranks", "layout", "recompute"),
    [
        ("Qwen1.5-MoE-A2.7B", {"num_hidden_layers": 4}, 16, {"tensor": 2, "expert": 4, "zero": 3}, False),
        pytest.param("Qwen1.5-MoE-A2.7B", {}, 16, {"tensor": 2, "expert": 4, "zero": 3}, False, marks=pytest.mark.full),
        pytest.param("Qwen1.5-MoE-A2.7B", {}, 16, {"expert": 4, "zero": 3}, True, marks=pytest.mark.full),
        pytest.param("Qwen2.5-VL-7B-Instruct", {}, 8, {"zero": 3}, 10, marks=pytest.mark.full),
        pytest.param("Qwen2.5-VL-7B-Instruct", {}, 8, {"tensor": 2, "zero": 3}, True, marks=pytest.mark.full),
        pytest.param("Qwen2.5-VL-7B-Instruct", SEVENTY_TWO, 64, {"tensor": 8, "zero": 3}, True, marks=pytest.mark.full),
    ],
    ids=["MoE of four layers", "MoE", "MoE recomputed", "7B partly recomputed", "7B recomputed", "72B"],
)
def test_a_dry_run_of_one_rank(reference, tmp_path, name, changes, ranks, layout, recompute):
    folder = ModelFolder(reference / "published" / name)
    if changes is SEVENTY_TWO:
        tower = {**folder.raw_config["vision_config"], "out_hidden_size": 8192, "intermediate_size": 3456}
        changes = {**changes, "vision_config": tower}
    if changes:
        folder = ModelFolder(edited_copy(folder.path, tmp_path / "model", **changes))
    settings = {"parallel": layout, "train": {"activation_checkpointing": recompute}}
    settings["train"]["batch_size"] = RECORDS * ranks // layout.get("tensor", 1)
    recipe = Recipe(model=folder.path, output="unused", data={"train": "unread"}, **settings)
    size = Size(LENGTH, LENGTH // 2, GRID[0] * GRID[1] * bool(folder.config.tower))
    execution = ExecutionPlan(recipe, folder, ranks, torch.device("cpu"), torch.bfloat16, size)
    vars(execution)["steps"] = Steps(
        execution.records, execution.mesh.data.size, 0
    )  # as one micro-batch, even on a CPU
    ((start_up, peak, sent),) = run_ranks(1, dry_run, recipe, ranks, execution.recomputed_layers)
    weights, largest = plan_memory(execution).weights, 2 * max(each.elements for each in execution.parameters)
    activations, traffic = activation_bytes(execution), plan_traffic(execution)
    print(
        f"planned/dry: weights {weights:.3g}/{start_up:.3g}, activations {activations:.3g}/{peak:.3g}, {traffic}/{sent}"
    )
    assert weights <= start_up <= 1.01 * weights + largest
    assert activations == pytest.approx(peak, rel=0.15)
    assert [traffic.tensor, traffic.expert] == pytest.approx([sent["tensor"], sent["expert"]], rel=0.1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="DeepSpeed would put the weights on the GPU")
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("Qwen2.5-VL-7B-Instruct", {"dora": True}),
        ("Qwen2.5-VL-7B-Instruct", {"dora": True, "dropout": 0.1}),
        ("Qwen2.5-VL-7B-Instruct", {"dora": True, "targets": ["q_proj", "up_proj"]}),
        ("Qwen2.5-VL-7B-Instruct", {"dropout": 0.1}),
        ("Qwen1.5-MoE-A2.7B", {"dropout": 0.1}),
    ],
    ids=str,
)
def test_a_dry_run_with_lora_s_variants(reference, tmp_path, name, lora):
    folder = ModelFolder(edited_copy(reference / "published" / name, tmp_path / "model", num_hidden_layers=4))
    settings = {
        "tune": {"lora": lora},
        "parallel": {"zero": 3},
        "train": {"batch_size": 8 * RECORDS, "activation_checkpointing": False},
    }
    recipe = Recipe(model=folder.path, output="unused", data={"train": "unread"}, **settings)
    size = Size(LENGTH, LENGTH // 2, GRID[0] * GRID[1] * bool(folder.config.tower))
    execution = ExecutionPlan(recipe, folder, 8, torch.device("cpu"), torch.bfloat16, size)
    vars(execution)["steps"] = Steps(execution.records, 8, 0)
    ((_, peak, _),) = run_ranks(1, dry_run, recipe, 8, 0)
    print(f"planned/dry: {activation_bytes(execution):.3g}/{peak:.3g}")
    assert activation_bytes(execution) == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize(
    ("device", "vision", "ranks", "expected"),
    [
        ("cuda", "lora", 1, [8]),
        ("cpu", "frozen", 1, [8]),
        ("cpu", "lora", 2, [1] * 8),
        ("cpu", "full", 1, [1] * 8),
        ("cpu", "full", 2, [8]),
    ],
)
def test_a_cpu_takes_fewer_records_at_once_if_their_activations_are_large(reference, device, vision, ranks, expected):
    folder = ModelFolder(reference / "published/Qwen2.5-VL-7B-Instruct")
    recipe = Recipe(model=folder.path, output="unused", data={"train": "unread"}, tune={"vision": vision})
    execution = ExecutionPlan(recipe, folder, ranks, torch.device(device), torch.bfloat16)
    assert list(map(len, execution.micro_batches([20] * 8, [1024] * 8))) == expected


def test_qlora_on_a_7b_model_is_planned_within_16_gb(reference):
    folder, plans = ModelFolder(reference / "published/Qwen2.5-VL-7B-Instruct"), {}
    for quantize in (None, "nf4"):
        sections = {"data": {"train": "unread", "max_length": 4096}, "tune": {"quantize": quantize}}
        recipe = Recipe(model=folder.path, output="unused", **sections)
        plans[quantize] = plan_memory(ExecutionPlan(recipe, folder, 1, torch.device("cuda"), torch.bfloat16))
    assert plans["nf4"].total < 0.9 * 16e9 < plans[None].total
    projections = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18944)
    assert plans[None].weights - plans["nf4"].weights == pytest.approx(projections * (16 - 4.5) / 8)


@pytest.mark.full_except("llama", "granitemoe", "idefics3", "qwen3_vl_moe")
@pytest.mark.parametrize("name", MODELS)
def test_every_family_has_a_plan_and_a_tiny_copy(tiny, tmp_path, name):
    folder = TinyModelFolder(tiny(name), tmp_path / "model.safetensors")
    folder.write_weights()
    model = Weights(folder).load(torch.float32, torch.device("cpu"))
    tune = dict.fromkeys(model.components(), "full")
    recipe = Recipe(model=tiny(name), output="unused", data={"train": "unread"}, tune=tune)
    plan = plan_memory(ExecutionPlan(recipe, folder, 1, torch.device("cpu"), torch.float32))
    assert plan.optimizer == 3 * plan.weights == 3 * sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.full
@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama", []),
        ("llama", ["tune.language=lora"]),
        ("llama", ["parallel.zero=1", "train.micro_batch_tokens=256"]),
        ("llama", ["parallel.zero=3", "train.activation_checkpointing=true"]),
        ("trashnet", []),
        ("trashnet", ["tune={vision: full, connector: full, language: full}"]),
        ("granitemoe", []),
        ("granitemoe", ["tune.quantize=nf4"]),
    ],
    ids=str,
)
def test_the_plan_is_near_the_peak_of_a_real_model(reference, name, overrides):
    data = reference / "data" / ("trashnet" if name == "trashnet" else "hh-helpful") / "train.jsonl"
    arguments = [f"recipes/{name}.yaml", f"data.train={data}", "train.batch_size=3", *overrides]
    planned, measured = planned_and_measured(*arguments)
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.full
def test_the_plan_covers_the_peak_of_a_large_batch_of_large_images(tmp_path):
    folder = write_config("Qwen2.5-VL-7B", tmp_path / "model", tiny=True)
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    records = [chat([noise(56, 56, seed).resize((896, 896)), "What?"], "This.") for seed in range(48)]
    data, train = write_records(tmp_path / "train.jsonl", records), {"batch_size": 48, "dtype": "float32"}
    recipe = Recipe(model=folder, output="unused", data={"train": data}, train=train)
    planned, measured = planned_and_measured(write_recipe(recipe, tmp_path / "recipe.yaml"))
    # A step's pixels are 0.9 GB. The runtime's allowance has room for a real tokenizer, which this model lacks.
    assert measured <= planned <= measured + 0.3


def planned_and_measured(*arguments):
    """In GB."""
    result = call("python", "-m", "benchmarks.memory", *arguments, CXX=os.environ.get("CXX", "g++"))
    print(result.stdout, result.stderr)
    return map(float, re.findall(r"([\d.]+) GB", result.stdout))
