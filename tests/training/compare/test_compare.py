"""`vltrain compare`, against scipy and scikit-learn."""

import json
import random
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support.commands import ROOT
from tests.support.reports import answered
from tests.support.samples import write_records
from vltrain import UserError, __version__
from vltrain.training.compare.comparison import compare
from vltrain.training.compare.pairing import Pair, clusters
from vltrain.training.compare.summary import summary


@pytest.fixture
def compared(tmp_path):
    def compared(first, second, *more, **settings):
        files = [write_records(tmp_path / name, rows) for name, rows in (("a.jsonl", first), ("b.jsonl", second))]
        return compare(*map(str, files), *more, **settings)

    return compared


def marked(marks, image=lambda line: f"{line}.png"):
    return [
        answered(line, "yes", "yes" if mark else "no", media=[image(line)], exact_match=float(mark))
        for line, mark in enumerate(marks, 1)
    ]


def scipy_interval(samples, statistic):
    settings = {"paired": True, "method": "percentile", "rng": np.random.default_rng(1)}
    return stats.bootstrap(samples, statistic, **settings).confidence_interval


def test_the_interval_is_scipy_s_and_the_test_is_mcnemar_s(compared):
    rng = np.random.default_rng(0)
    first = rng.random(300) < 0.6
    second = np.where(rng.random(300) < 0.25, rng.random(300) < 0.8, first)
    result = compared(marked(first), marked(second))
    found, fixed, broken = result["metrics"]["exact_match"], ~first & second, first & ~second
    assert found["interval"] == pytest.approx(scipy_interval([1.0 * second - first], np.mean), abs=0.004)
    exact = stats.binomtest(int(fixed.sum()), int(fixed.sum() + broken.sum())).pvalue
    assert found["p_value"] == pytest.approx(exact, abs=0.005) and found["verdict"] == "better"
    for kind, expected in (("fixed", fixed), ("broken", broken)):
        assert [each["b"]["line"] - 1 for each in result[kind]] == np.flatnonzero(expected).tolist()
    assert compared(marked(first)[::-1], marked(second))["metrics"] == result["metrics"]
    assert compared(marked(first), marked(second), seed=1)["metrics"] != result["metrics"]


def test_questions_about_one_image_count_as_one(compared):
    """Four receipts of twenty are fixed, which may be chance. Ten questions about each make it no surer."""
    first, second = np.zeros(20), np.arange(20) < 4
    result = compared(*(marked(np.repeat(own, 10), lambda line: f"{(line - 1) // 10}.png") for own in (first, second)))
    found = result["metrics"]["exact_match"]
    assert found["interval"] == pytest.approx(scipy_interval([second - first], np.mean))
    assert (result["clusters"], found["verdict"]) == (20, "unclear")
    assert found["p_value"] == pytest.approx(2 / 2**4, abs=0.01)
    alone = compared(*(marked(own, lambda line: "one.png") for own in (first, second)))
    assert alone["metrics"]["exact_match"]["interval"] is None


@given(st.lists(st.sets(st.sampled_from("abcdefg"), min_size=1, max_size=2), min_size=1, max_size=8), st.booleans())
def test_clusters_are_the_connected_components(media, has_example):
    from scipy.sparse.csgraph import connected_components

    media = [*media, {"z"}]
    found = clusters([Pair({}, {}, [*own, *["example"] * has_example], "") for own in media])
    assert found == connected_components(np.array([[bool(a & b) for a in media] for b in media]))[1].tolist()


def test_an_error_rate_is_weighed_by_length_and_lower_is_better(compared):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 90, 60)
    edits = [rng.binomial(lengths, share) for share in (0.3, 0.2)]
    sides = [
        [
            answered(line, "a", "b", cer=count / length)
            | {"metric_weights": {"cer": length}, "lower_is_better": ["cer"]}
            for line, (count, length) in enumerate(zip(own.tolist(), lengths.tolist(), strict=True))
        ]
        for own in edits
    ]
    result = compared(*sides)
    expected = scipy_interval([*edits, lengths], lambda a, b, n, axis: (b.sum(axis) - a.sum(axis)) / n.sum(axis))
    assert result["metrics"]["cer"]["interval"] == pytest.approx(expected, abs=0.002)
    assert result["metrics"]["cer"]["verdict"] == "better"
    assert len(result["fixed"]) + len(result["better"]) == (edits[1] < edits[0]).sum()


def test_a_classifier_s_file_has_references_and_no_metrics(compared):
    from sklearn.metrics import accuracy_score, f1_score

    def rows(found):
        return [
            {**answered(line, int(truth[line]), None), "logits": own, "probs": own, "label": name, "labels": [name]}
            for line, index in enumerate(found)
            for name, own in [("cat dog eel".split()[index], np.eye(3)[index].tolist())]
        ]

    truth, first, second = np.random.default_rng(0).choice(3, (3, 50), p=[0.6, 0.3, 0.1])
    found = compared(rows(first), rows(second))["metrics"]
    for key, own in (("a", first), ("b", second)):
        assert found["accuracy"][key] == pytest.approx(accuracy_score(truth, own))
        assert found["macro_f1"][key] == pytest.approx(f1_score(truth, own, average="macro"))


@pytest.mark.parametrize("with_digests", [False, True])
def test_records_pair_by_what_they_are(compared, with_digests):
    """The second day's sheet lies elsewhere, is sorted otherwise, has more rows, and has a label corrected."""

    def sheet(folder, system, entries):
        rows = []
        for line, (image, reference, mark) in enumerate(entries, 2):
            name = f"new-{line}" if with_digests and folder == "/day2" else image
            row = answered(
                line, reference, "?", "<image>Total?", [f"{folder}/{name}"], f"{folder}.csv", exact_match=mark
            )
            row["prompt"].insert(0, {"role": "system", "content": system})
            rows.append(row | {"media_digests": [image]} if with_digests else row)
        return rows

    first = sheet("day1", "Read.", [("x/1.png", "5", 0.0), ("y/1.png", "5", 1.0), ("x/2.png", "6", 1.0)])
    second = sheet(
        "/day2", "Look.", [("z/1.png", "5", 0.0), ("x/2.png", "7", 0.0), ("y/1.png", "5", 0.0), ("x/1.png", "5", 1.0)]
    )
    result = compared(first, second)
    assert (result["records"], result["a"]["only_here"], result["b"]["only_here"]) == (2, 1, 2)
    text = summary([result], 10)
    assert "the reference has changed: 1 record(s), at /day2.csv:3 in B" in text
    assert text.index("/day2.csv:5 (day1.csv:2 in A)") < text.index("Broken") < text.index("/day2.csv:4 (day1.csv:3 in")
    assert "1 only in A and 2 only in B" in text
    with pytest.raises(
        UserError,
        match=r"none of the 1 records.* 1 differ in the reference(.|\n)*vltrain eval MODEL_B --input FILE --output b",
    ):
        compared(first[2:], second)


def test_a_run_s_one_question_may_be_reworded_but_not_replaced(compared):
    def rows(question, references):
        return [answered(n, text, "y", question, [f"{n}.png"], anls=0.0) for n, text in enumerate(references)]

    result = compared(rows("Red?", "ynyn"), rows("Is it red?", "ynyn"))
    assert result["records"] == 4 and "A and B word their question differently." in result["notes"]
    with pytest.raises(UserError, match="none of the 4 records"):
        compared(rows("Red?", "ynyn"), rows("Big?", "yynn"))


def test_the_loss_has_an_interval_and_lists_no_record_beside_other_scores(compared):
    def rows(losses, tokens):
        return [row | {"loss": x, "tokens": n} for row, x, n in zip(marked([0] * 30), losses, tokens, strict=True)]

    rng = np.random.default_rng(0)
    (first, second), tokens = rng.random((2, 30)), rng.integers(1, 50, 30)
    files = rows(first.tolist(), tokens.tolist()), rows(second.tolist(), tokens.tolist())
    result = compared(*files)
    expected = scipy_interval([(second - first) * tokens, tokens], lambda x, n, axis: x.sum(axis) / n.sum(axis))
    assert result["metrics"]["loss"]["interval"] == pytest.approx(expected, abs=0.01)
    assert not result["better"] and len(compared(*files, ["loss"])["better"]) == (second < first).sum()
    assert "loss" not in compared(files[0], rows(second.tolist(), [1] * 30))["metrics"]


def test_several_are_set_in_one_table_if_they_have_the_same_records(compared):
    results = [compared(marked([0] * 10), marked([1] * count + [0] * (10 - count))) for count in (2, 9)]
    assert summary(results, 0).splitlines()[-1].split() == ["exact_match", "0.0000", "0.2000", "(better)", "0.9000"]
    assert "can't be set in one table" in summary([*results, compared(marked([0] * 10), marked([1] * 5))], 0)


def test_a_record_s_own_system_prompt_is_a_part_of_it(compared):
    def rows(*documents):
        prompts = [[{"role": "system", "content": text}, {"role": "user", "content": "True?"}] for text in documents]
        return [answered(line, "yes", "no", anls=0.0) | {"prompt": own} for line, own in enumerate(prompts)]

    result = compared(rows("a", "b", "c"), rows("d", "b", "a"))
    assert (result["records"], result["clusters"]) == (2, 2)


def test_generated_answers_are_scored_and_one_metric_may_decide(compared):
    def rows(*answers):
        return [answered(line, '{"a": 1, "b": 2}', text) for line, text in enumerate(answers)]

    first = rows('{"a": 1, "b": 3}', "\x1b[2Jno", "other")
    second = rows('{"b":2,"a":1}', '{"a": 1, "b": 2}', "other")
    first[2]["references"] = ["other"]
    result = compared(first, second)
    assert [result["metrics"]["exact_match"][key] for key in "ab"] == pytest.approx([1 / 3, 2 / 3])
    assert result["metrics"]["json_field_accuracy/b"]["b"] == pytest.approx(2 / 3) and "\x1b" not in summary(
        [result], 10
    )
    assert [len(each["fixed"]) for each in (result, compared(first, second, ["json_field_accuracy"]))] == [1, 2]
    with pytest.raises(UserError, match="Did you mean 'exact_match'"):
        compared(first, second, ["exact_match", "exactmatch"])


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    with tarfile.open(ROOT / "tests/released/files.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


def test_released_runs_checkpoints_and_answers(released, tmp_path):
    def steps(*paths):
        result = compare(*map(str, paths))
        return result["a"]["step"], result["b"]["step"]

    run = shutil.copytree(released / "finished", tmp_path / "run")
    assert steps(run, released / "answers.jsonl") == (6, None)
    assert steps(released / "lora", run / "checkpoints/step-6") == (4, 6)
    (run / "run.json").write_text(json.dumps({"format": 1, "exported_step": 2}))
    assert steps(run, run / "adapter") == (2, 2)
    assert compare(str(run), str(released / "finished"))["metrics"]["loss"]["interval"] is None
    for name in ("dpo", "classify", "model"):
        with pytest.raises(UserError, match=f"vltrain eval {released / name} (--input FILE )?--output {name}.jsonl"):
            steps(released / name, run)


def test_a_damaged_file_is_refused_or_read(tmp_path):
    whole, rng = write_records(tmp_path / "a.jsonl", marked([0, 1, 1])), random.Random(0)
    content, other = whole.read_bytes(), tmp_path / "b.jsonl"
    other.write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"))
    assert compare(str(whole), str(other))["records"] == 3
    for bad, message in ((content[:-9], ":3 is cut off"), (b"", "is empty"), (b'{"question": "?"}\n', ":1 is not a")):
        other.write_bytes(bad)
        with pytest.raises(UserError, match=message):
            compare(str(whole), str(other))
    for _ in range(150):
        rows = marked([0, 1, 1])
        holder = rng.choice([rows[1], rows[1]["metrics"], rows[1]["prompt"][0]])
        holder[rng.choice([*holder, "chosen", "logits", "probs", "reward"])] = rng.choice([None, 1, "x", [], [1], {}])
        try:
            summary([compare(str(whole), str(write_records(other, rows)))], 3)
        except UserError as error:
            assert str(error).startswith(f"{other}:2 ")


def test_the_command_and_the_version_need_no_torch(released):
    def printed(*arguments):
        code = "import sys; sys.modules['torch'] = None; from vltrain.cli import main; main()"
        return subprocess.run([sys.executable, "-c", code, *arguments], stdout=-1, text=True, check=True).stdout

    assert printed("--version") == f"vltrain {__version__}\n"
    results = json.loads(printed("compare", released / "lora", released / "finished", released / "lora", "--json"))
    assert [each["b"]["step"] for each in results] == [6, 4]
