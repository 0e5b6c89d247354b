"""Published weights against transformers, in float32, at every position."""

import pytest

from tests.support.oracle import Oracle
from tests.support.ours import Ours, assert_all_close, example, sharded_logits
from tests.support.ranks import run_ranks
from tests.support.samples import chat, noise, turn

TOLERANCE = 1e-3
TEXTS = [
    chat(["Name the capital of France."], "Paris."),
    [turn("system", "Be brief."), *chat(["2 + 2?"], "4"), *chat(["And in Chinese?"], "四 (sì)")],
]


class Case:
    def __init__(self, model):
        self.model, oracle = model, Oracle(model)
        self.conversations, self.settings = TEXTS, {}
        if oracle.sees:
            self.conversations = [TEXTS[1], chat([noise(40, 30).resize((640, 480)), "What is this?"], "Coloured dots.")]
            self.settings = {"max_image_tokens": 64}
            oracle.processor.image_processor.do_image_splitting = False
            oracle.processor.image_processor.size = {"longest_edge": 512}
        self.tokens = [oracle.inputs(messages).input_ids[0].tolist() for messages in self.conversations]
        self.logits = [oracle.logits(messages) for messages in self.conversations]


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def case(request):
    return Case(request.param)


def test_one_rank(case):
    ours = Ours(case.model, **case.settings)
    assert [example(ours.pipeline, messages).tokens.tolist() for messages in case.conversations] == case.tokens
    alone = [ours.packed([messages])[0] for messages in case.conversations]
    for logits in (alone, ours.packed(case.conversations), ours.paged(case.conversations)):
        assert_all_close(logits, case.logits, TOLERANCE)


def test_three_tensor_parallel_ranks(case):
    for packed, paged, _ in run_ranks(3, sharded_logits, case.model, case.conversations, case.settings):
        assert_all_close([*packed, *paged], case.logits * 2, TOLERANCE)
