"""The flags that an out-of-memory message names reach the engine of each command that can print it."""

import pytest

from tests.support.runs import recipe_for, run
from tests.support.samples import chat, pairs_of, read_rows, write_records
from vltrain.cli.generate import generate
from vltrain.cli.score import score

RECORDS = [chat(["A question of several dozen tokens, in any tokenizer that has only bytes?"], "Yes")]
REFUSED = [
    ({"max_model_len": 16}, " 16"),
    ({"max_num_batched_tokens": 0}, "max_num_batched_tokens"),
    ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
]


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "records.jsonl", RECORDS)


@pytest.fixture(scope="module")
def reward_model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    pairs = write_records(folder / "pairs.jsonl", pairs_of(RECORDS))
    return run(recipe_for(tiny("qwen2"), pairs, folder / "run", task="reward")).export


def refusal(capsys, command, *arguments, **flags):
    with pytest.raises(SystemExit) as ending:
        command(*arguments, **flags)
    assert ending.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(("flags", "cause"), REFUSED)
def test_generate_refuses(tiny, data, tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, generate, str(tiny("qwen2")), records=data, output=tmp_path / "out", **flags)


@pytest.mark.parametrize(("flags", "cause"), REFUSED)
def test_score_refuses(reward_model, data, tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, score, str(reward_model), data, tmp_path / "out", **flags)


def test_smaller_steps_change_no_answer_but_a_length_limit_may(tiny, data, tmp_path, capsys):
    model, settings = str(tiny("qwen2")), {"records": data, "max_tokens": 8}
    generate(model, output=tmp_path / "plain", **settings)
    generate(model, output=tmp_path / "small", max_num_batched_tokens=5, **settings)
    assert read_rows(tmp_path / "small") == read_rows(tmp_path / "plain")
    assert "settings" in refusal(capsys, generate, model, output=tmp_path / "plain", max_model_len=200, **settings)
