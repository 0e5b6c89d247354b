"""The run folders and checkpoints of release 0.1.0 are models too."""

from pathlib import Path

import pytest

import vltrain
from tests.released.test_files import ASK, expected  # noqa: F401 (a fixture)
from tests.released.write import PLACE
from tests.support.server import running
from vltrain.cli.export import export


@pytest.mark.full_except("lora")
@pytest.mark.parametrize("name", ["lora", "finished", "finished/checkpoints/step-2"])
def test_they_give_the_numbers_that_the_release_gave(monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)  # they don't say where their relative paths start
    logged = [row for row in vltrain.Run(PLACE / name.partition("/")[0]).metrics if "eval/loss" in row]
    row = logged[0] if "/" in name else min(logged, key=lambda row: row["eval/loss"])
    given = vltrain.evaluate(PLACE / name)
    shared = [key for key in row if key in given and isinstance(row[key], float)]
    assert "eval/loss" in shared and [given[key] for key in shared] == pytest.approx([row[key] for key in shared], 1e-4)


@pytest.mark.full
def test_a_finished_run_answers_as_its_export_did(expected):  # noqa: F811
    with running("finished") as client:
        assert client.logprobs(ASK) == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.full
def test_an_unfinished_run_of_two_ranks_answers_as_its_export_would():
    export(Path("dpo"), Path("exported"))
    with running("dpo") as client, running("exported") as exported, running("model") as base:
        assert client.logprobs(ASK) == exported.logprobs(ASK) != base.logprobs(ASK)
    assert vltrain.evaluate("dpo")["eval/margin"] != 0
