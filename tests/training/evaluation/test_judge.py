import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.tiny import edited_copy
from tests.support.runs import recipe_for, run
from tests.support.samples import chat, pairs_of, write_records
from vltrain import Recipe, UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.inputs.conversation import Turn
from vltrain.platform.device import choose_dtype
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.evaluation.judge import Judge, judge_of, open_judge
from vltrain.training.evaluation.readable import Readable
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import plan_memory


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "judge", copy_function=shutil.copyfile)
    tensors = load_file(folder / "model.safetensors")
    tensors["score.weight"] = tensors.pop("lm_head.weight")[:1].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edited_copy(tiny("qwen3"), folder, architectures=["Qwen3ForSequenceClassification"], id2label={"0": "LABEL_0"})
    return folder


@pytest.mark.parametrize("has_room", [True, False])
def test_the_judge_reads_its_weights_once_if_the_host_has_room(folder, has_room):
    judge = Judge(str(folder), ONE_PROCESS, 64)

    def rewards():
        return judge(
            {0: ("here", [Turn("user", ("Why?",))], Turn("assistant", ("Because.",)))}, Readable([0], ONE_PROCESS)
        )

    with patch("vltrain.training.evaluation.judge.memory", return_value=(judge.bytes * (2 if has_room else 1), 0)):
        first = rewards()
        with patch.object(Weights, "held", autospec=True, side_effect=Weights.held) as read:
            assert rewards() == first and first[0] != 0
    assert read.called != has_room


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "tune", [{}, {"language": "full"}, {"quantize": "nf4", "lora": {"targets": ["q_proj"]}}], ids=str
)
def test_a_run_and_its_checkpoint_judge_as_their_export(tiny, tmp_path, tune, dtype, monkeypatch):
    # As on a GPU. Many CPUs would take float32, and with it the checkpoint's unrounded weights.
    monkeypatch.setattr("vltrain.training.evaluation.judge.choose_dtype", lambda _, *rest: choose_dtype(dtype, *rest))
    data = write_records(tmp_path / "x.jsonl", pairs_of([chat(["Hi"], "Hello")]))
    sections = {"tune": tune, "train": {"steps": 3, "dtype": dtype}, "export": {"check": False}}
    finished = run(recipe_for(tiny("llama"), data, tmp_path / "run", task="reward", **sections))
    assert open_judge(str(finished.folder)).path == finished.export
    answered = {0: ("here", [Turn("user", ("Hi",))], Turn("assistant", ("Hello",)))}
    ours, theirs = (
        Judge(str(model), ONE_PROCESS, 64)(answered, Readable([0], ONE_PROCESS))
        for model in (finished.folder / "checkpoints/step-3", finished.export)
    )
    assert ours == theirs
    shutil.rmtree(finished.export)
    with pytest.raises(UserError, match="Name one of its checkpoints"):
        open_judge(str(finished.folder))


def test_the_memory_plan_counts_the_judge(tiny, folder):
    def plan(device, **evaluation):
        data = {"train": "unread", "validation": "unread", "max_length": 2}
        recipe = Recipe(model=tiny("llama"), output="unused", data=data, eval=evaluation, train={"batch_size": 1})
        model, device = ModelFolder(recipe.model), torch.device(device)
        return plan_memory(ExecutionPlan(recipe, model, 1, device, torch.float32, judge=judge_of(recipe)))

    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert plan("cpu", reward_model=folder).total - plan("cpu").total == pytest.approx(stored, rel=0.1)
    on_a_gpu = plan("cuda", reward_model=folder)
    assert on_a_gpu.host.judge == pytest.approx(stored, rel=0.1)
    assert on_a_gpu.activations + on_a_gpu.buffers >= stored > plan("cuda").buffers
