"""The letter of an answer to a multiple-choice question."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vltrain.training.evaluation.answer_metrics import ANSWER_METRICS
from vltrain.training.evaluation.metrics import choices
from vltrain.training.evaluation.metrics.choices import chosen, options_in

QUESTION = "<image>Which?\nA. York\nB. Paris\nC. A cat\nD. B cells\nE. New York\nF. 1.5\nAnswer with the letter."
WRITTEN = {
    "A": ["A", "a.", "A is correct", "The answer is A because it is old.", "york", "A: it is old", "A York"],
    "B": [
        *("B", "(b)", "b)", "B. Paris", "B Paris", "**B**", "[B]", "Option B", "B, a city", "B\nIt is big.", "B. York"),
        *("The answer is B", "Answer: (B) Paris", "**Answer:**\nB", "the correct option is b.", "I would choose B."),
        *("\\boxed{B}", "$\\boxed{\\text{B}}$", "<answer>B</answer>", '{"answer": "B"}', "答案是B", "B, I think"),
        *("A seems likely, but the answer is B.", "The answer is A. No, the final answer is B.", "So B is correct."),
        *("Paris.", "The answer is Paris", "I think it's Paris, not York.", "It must be (B).", "It is not (A) but (B)"),
        *("It is B", "I think it's B.", "York is too small, so B.", "York is small.\n\nB", "B. The grade is A"),
        "A. York is small.\nB. Paris is big.\nAnswer: B",
    ],
    "C": ["A cat", "The answer is a cat.", "A cat sits there."],
    "D": ["B cells", "The answer is B cells.", "B cells make them."],
    "E": ["It is New York."],
    "F": ["1.5", "About 1.5 of them"],
    "AC": ["A, C", "A and C", "AC", "The answer is A or C", "(a), (c)"],
    "": [
        *("", "A dog", "a dog", "I don't know", "G", "Both", "The answer is not B", "York or Paris", "11.55"),
        *("The answer is a dog.", "A. York\nB. Paris", "A.M.", "B-52", "e.g. a dog"),
        *("It is A or B", "Take vitamin C."),
    ],
}


@pytest.mark.parametrize("letters", WRITTEN)
def test_answers_as_models_write_them(letters):
    read = {answer: "".join(sorted(chosen(answer, options_in(QUESTION)))) for answer in WRITTEN[letters]}
    assert read == dict.fromkeys(read, letters)


@pytest.mark.parametrize(
    "question",
    ["Which? (A) tin (B) Glass", "Which? a) tin, b) glass.", "Plan A. Which?\nA: tin\nB: glass\nSay A. or C. only"],
)
def test_options_as_questions_list_them(question):
    assert options_in(question) == {"A": "tin", "B": "glass"}


def test_without_options_a_sentence_chooses_nothing():
    assert not chosen("X marks the spot", {}) and chosen("X is correct", {}) == {"X"}


@pytest.mark.parametrize("phrase", ["the answer is ", "it is Paris "])
def test_an_answer_that_loops_is_not_read_again_for_each_repeat(phrase):
    with patch.object(choices, "_plain", wraps=choices._plain) as plain, patch.object(choices, "_DENIED") as denied:
        chosen(text := phrase * 1000, options_in(QUESTION))
    read = [len(call.args[0]) for call in plain.call_args_list]
    read += [call.args[2] - call.args[1] for call in denied.search.call_args_list]
    assert sum(read) < 20 * len(text)


PIECES = st.sampled_from([*'AaBI019 ,.()[]{}":\n-', "answer is ", "100 200 ", '"x": 1, ', '"w": ', "<box>", "```"])


@given(st.lists(PIECES, max_size=30).map("".join), st.lists(PIECES, max_size=30).map("".join))
def test_no_text_breaks_a_metric(answer, reference):
    for name in ("multiple_choice", "box_iou", "valid_json", "json_field_accuracy"):
        assert 0 <= (ANSWER_METRICS[name](answer, reference) or 0) <= 1
    assert ANSWER_METRICS["box_iou"](answer, answer) in (1, None)
