"""The family that the manual adds, registered by the manual's own code."""

import re
from unittest.mock import patch

import pytest

from tests.support.commands import ROOT
from tests.support.models import tiny
from tests.support.models.oracle import Oracle
from tests.support.models.ours import Ours, assert_all_close
from vltrain import UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.models.families import FAMILIES


def smollm3():
    return tiny.text_model("SmolLM3", **tiny.rope(), num_hidden_layers=4, attention_bias=True, mlp_bias=True)


def test_the_example_gives_the_logits_of_transformers(tmp_path, monkeypatch):
    with patch.dict(tiny.MODELS, smollm3=smollm3):
        folder = tiny.build("smollm3", tmp_path / "HuggingFaceTB/SmolLM3-3B")
    with pytest.raises(UserError, match="not supported"):
        ModelFolder(folder)
    monkeypatch.chdir(tmp_path)
    definition, trial = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/adding-a-family.md").read_text())
    with patch.dict(FAMILIES):
        exec(definition + trial, {})
        ours = Ours(folder)
    oracle, conversations = Oracle(folder), tiny.conversations_for("smollm3")
    expected = [oracle.logits(messages) for messages in conversations]
    assert_all_close(ours.packed(conversations), expected, 1e-4)
    assert_all_close(ours.paged(conversations), expected, 1e-4)
