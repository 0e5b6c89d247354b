"""A short run's update is smaller than the gaps between 16-bit weights, and must still be in what is served."""

import re
import shutil
from unittest.mock import patch

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.adapters import tuned
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import conversations_for
from tests.support.runs import recipe_for, run
from tests.support.samples import chat, pairs_of, sides_of, write_records
from vltrain import Engine, UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.cli.export import export
from vltrain.layers.linear import Linear, Lora
from vltrain.parallel.shards import Split

PAIRS = pairs_of([chat([f"Name {word}."], f"it is {word}") for word in ("a cat", "the sea", "red", "two")])
SHORT = {"steps": 10, "lr": 2e-5, "adam_eps": 1e-8, "weight_decay": 0, "dtype": "bfloat16"}


def published(source, target, dtype=torch.bfloat16):
    """With weights that 16 bits can hold, as real models' are."""
    path = shutil.copytree(source, target) / "model.safetensors"
    save_file({name: value.to(dtype).float() for name, value in load_file(path).items()}, path, {"format": "pt"})
    return target


def nearest():
    return patch("vltrain.checkpoint.export.narrowed", lambda values, dtype, *_: values.to(dtype))


def stored(folder):
    return load_file(folder / "model.safetensors")


def share_kept(base, exact, found):
    """Of the exact update, along it."""
    updates = {name: exact[name].double() - base[name] for name in exact if name in base and "score" not in name}
    along = sum(((found[name].double() - base[name]) * update).sum() for name, update in updates.items())
    return float(along / sum(update.square().sum() for update in updates.values()))


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    return published(tiny("wide"), tmp_path_factory.mktemp("short") / "base")


@pytest.fixture(scope="module")
def short(base):
    """Ten steps of DPO, with its exact export beside it."""
    data = write_records(base.with_name("pairs.jsonl"), PAIRS)
    finished = run(recipe_for(base, data, base.with_name("run"), task="dpo", train=SHORT))
    export(finished.folder, base.with_name("exact"), dtype="float32", check=False)
    return finished


@torch.no_grad()
def margin(oracle):
    totals = [-oracle.loss([side]) * oracle.trained(side).sum() for side in sides_of(PAIRS)]
    return float(sum(totals[::2]) - sum(totals[1::2]))


def test_the_export_gains_the_adapter_s_margin(base, short):
    before = margin(adapted := Oracle(base))
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, short.adapter)
    assert margin(Oracle(short.export)) - before == pytest.approx(margin(adapted) - before, rel=0.1)
    assert {tensor.dtype for tensor in stored(short.export).values()} == {torch.bfloat16}
    assert 90 <= int(re.search(r"keeps (\d+)% of what training", (short.export / "README.md").read_text())[1]) <= 110


@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_unmerged_update_survives_16_bit_arithmetic(is_mixed):
    """Or the trainer, and a server with the adapter, would have a weaker model than the export."""
    generator = torch.Generator().manual_seed(0)
    layer, adapted = (Linear(Split(64), {"q": Split(96), "k": Split(32)}, False) for _ in range(2))
    adapted.add_lora(Lora([["q"], ["k"]], 4, [1.0, 1.0]))
    shapes = {"weight": ((128, 64), 1), "lora_a": ((8, 64), 1), "lora_b": ((128, 4), 2e-4)}
    for name, (shape, size) in shapes.items():
        setattr(adapted, name, torch.nn.Parameter((torch.randn(shape, generator=generator) * size).bfloat16(), False))
    layer.weight, x = adapted.weight, torch.randn(512, 64, generator=generator).bfloat16()
    with torch.no_grad():
        gained = (layer(x, [(slice(None), {layer: adapted})]) if is_mixed else adapted(x)).float() - layer(x).float()
    exact = x.float() @ (adapted.merged(adapted.weight, adapted.lora_a, adapted.lora_b) - adapted.weight.float()).T
    assert float((gained * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.1)


def test_decoding_with_an_adapter_in_16_bits_follows_float32(base, tmp_path):
    adapter, prompts = tuned(base, tmp_path, seed=0).adapter, [chat(["Hi"]), chat(["Name a cat."])]
    with Engine(base, dtype="bfloat16", lora_modules={"x": adapter}) as engine:
        answers = engine.chat(prompts, "x", max_tokens=12, temperature=0, logprobs=True)
    oracle = Oracle(tmp_path / "merged")
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.cat([oracle.inputs(prompt, prompt=True).input_ids[0], own := torch.tensor(answer.token_ids)])
        expected = oracle.model(tokens[None]).logits[0, -len(own) - 1 : -1].log_softmax(1).gather(1, own[:, None])
        assert [each.logprob for each in answer.logprobs] == pytest.approx(expected.flatten().tolist(), abs=0.1)


def test_the_rounding_is_repeatable_and_never_goes_past_a_neighbour(base, short, tmp_path):
    export(short.folder, tmp_path, check=False)
    assert (tmp_path / "model.safetensors").read_bytes() == (short.export / "model.safetensors").read_bytes()
    found = stored(short.export)
    for name, exact in stored(base.with_name("exact")).items():
        assert ((found[name].float() - exact).abs() <= exact.abs() * 2**-7).all()
        assert name.endswith("proj.weight") or torch.equal(found[name].float(), exact)


def test_a_float32_export_keeps_its_update_when_loaded_in_16_bits(base, short):
    exact = base.with_name("exact")
    wide, narrow = (
        Weights(ModelFolder(each)).load(torch.bfloat16, torch.device("cpu")) for each in (exact, short.export)
    )
    before = Weights(ModelFolder(base)).load(torch.float32, torch.device("cpu")).state_dict()
    after = Weights(ModelFolder(exact)).load(torch.float32, torch.device("cpu")).state_dict()
    assert share_kept(before, after, wide.state_dict()) == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(wide.state_dict(), narrow.state_dict(), atol=0, rtol=0)


def test_the_check_catches_rounding_to_the_nearest(base, short, tmp_path, capsys):
    with nearest():
        with pytest.raises(SystemExit):
            export(short.folder, tmp_path / "asked", dtype="bfloat16")
        assert re.search(r"not kept, as in bfloat16 the export keeps [1-6]\d% of", capsys.readouterr().err)
        export(short.folder, tmp_path / "auto")
    assert [path.name for path in tmp_path.iterdir()] == ["auto"]
    torch.testing.assert_close(stored(tmp_path / "auto"), stored(base.with_name("exact")), atol=0, rtol=0)


def test_a_quantised_export_says_that_rounding_outweighs_training(short, tmp_path):
    export(short.folder, tmp_path, quantize="int4")
    assert re.search(r"int4.* \d+ times as far as training did", (tmp_path / "README.md").read_text())


def test_a_run_that_changed_nothing_exports_its_base(base, tmp_path):
    data = write_records(tmp_path / "pairs.jsonl", PAIRS)
    still = run(recipe_for(base, data, tmp_path / "run", task="dpo", train={**SHORT, "lr": 0, "steps": 1}))
    assert all(torch.equal(stored(still.export)[name], value.bfloat16()) for name, value in stored(base).items())


def test_a_qlora_export_is_not_rounded_back_to_its_base(base, tmp_path):
    data, tune = write_records(tmp_path / "x.jsonl", sides_of(PAIRS)), {"quantize": "nf4"}
    finished = run(recipe_for(base, data, tmp_path / "run", tune=tune, train={**SHORT, "steps": 2}))
    with pytest.raises(UserError, match="would undo most of what it learned"):
        Engine(finished.export, quantization="nf4")


@pytest.mark.full
def test_a_base_that_is_stored_quantised_is_not_rounded_back_either(base, tmp_path, capsys):
    export(base, tmp_path / "int4", quantize="int4")
    data = write_records(tmp_path / "x.jsonl", sides_of(PAIRS))
    finished = run(recipe_for(tmp_path / "int4", data, tmp_path / "run", train={**SHORT, "dtype": "float32"}))
    with pytest.raises(SystemExit):
        export(finished.folder, tmp_path / "again", quantize="int4")
    assert "in int4 the export keeps" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "task", "tune", "dtypes"),
    [
        ("wide-moe", "sft", {}, "bfloat16 bfloat16 bfloat16"),
        ("qwen3_vl_moe", "classify", {}, "bfloat16 bfloat16 bfloat16"),
        ("wide-vl", "sft", {"vision": "lora", "language": "frozen"}, "bfloat16 bfloat16 bfloat16"),
        ("wide", "reward", {}, "float16 float16 float16"),
        ("wide", "sft", {"language": "full"}, "bfloat16 float32 bfloat16"),
        ("wide", "sft", {}, "float16 float32 bfloat16"),
        ("wide", "sft", {"quantize": "nf4"}, "bfloat16 bfloat16 bfloat16"),
    ],
)
def test_every_kind_of_run(tiny, tmp_path, name, task, tune, dtypes):
    grid, trained, exported = dtypes.split()
    model, records = published(tiny(name), tmp_path / "base", getattr(torch, grid)), conversations_for(name)[:4]
    labelled = [{"messages": each, "label": index % 2} for index, each in enumerate(records)]
    data = write_records(tmp_path / "x.jsonl", pairs_of(records) if task == "reward" else labelled)

    def exports(output, lr):
        train = {**SHORT, "steps": 4, "lr": lr, "dtype": trained}
        sections = {"task": task, "tune": tune, "train": train, "export": {"dtype": exported}}
        finished = run(recipe_for(model, data, tmp_path / output, **sections))
        export(finished.folder, tmp_path / f"{output}-exact", dtype="float32", check=False)
        return stored(tmp_path / f"{output}-exact"), stored(finished.export)

    (before, _), (exact, found) = exports("still", 0), exports("run", 5e-6 if grid == "float16" else 5e-5)
    plain = {key: value.to(getattr(torch, exported)) for key, value in exact.items()}
    assert share_kept(before, exact, found) == pytest.approx(1, abs=0.1)
    assert share_kept(before, exact, plain) != pytest.approx(1, abs=0.1), "the case must be a hard one"
