"""What a user is told of the data before training."""

import logging
from contextlib import closing

import pytest

from tests.support.data import said
from tests.support.runs import recipe_for, train_before
from tests.support.samples import write_records
from vltrain import UserError
from vltrain.training.preflight.data_report import Faults, report_data
from vltrain.training.starting.preparation import open_model, prepare


def test_the_unused_fields_are_listed_by_check_and_logged_by_training(tiny, tmp_path, capsys, caplog):
    train = write_records(tmp_path / "a.jsonl", [said("A?", "a", id=1, source="web"), said("B?", "b", id=2)])
    held_out = write_records(tmp_path / "b.jsonl", [said("C?", "c", rater="kim")])
    recipe = recipe_for(tiny("llama"), train, tmp_path / "run", data={"validation": held_out})
    with closing(prepare(recipe, open_model(recipe))) as inputs:
        report_data(recipe, inputs, Faults(), False)
    first, second = (" ".join(part.split()) for part in capsys.readouterr().out.split("Validation data"))
    assert first.endswith("that have them: id 2 source 1") and "that have them: rater 1 " in second
    with caplog.at_level(logging.INFO, "vltrain"):
        train_before(1, recipe)
    line = "Fields that are not used: 'id' (2), 'source' (1) in the training data; 'rater' (1) in the validation data."
    assert caplog.messages.count(line) == 1


@pytest.mark.parametrize(
    ("records", "columns", "message"),
    [
        (["{'text': 'a', 'label': 1}"], {}, r"x.jsonl:1: not valid JSON"),
        ([{"text": "a", "label": "x"}, '{"text": "b", "label": "y"'], {}, r"x.jsonl:2: not valid JSON.* 1 class"),
        ([{"text": "a", "kind": "x"}], {"label": "knd"}, r"has a column 'knd'. Did you mean 'kind'\?"),
        ([{"text": "a"}], {}, r'^[^{]*no record in .* has a "label"'),
    ],
)
def test_a_classifier_names_the_record_that_spoils_its_classes(tiny, tmp_path, records, columns, message):
    path = write_records(tmp_path / "x.jsonl", records)
    recipe = recipe_for(tiny("llama"), path, tmp_path / "run", task="classify", data={"columns": columns})
    with pytest.raises(UserError, match=message):
        prepare(recipe, open_model(recipe))
