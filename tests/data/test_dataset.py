import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import dataset_of
from tests.support.models.ours import example, pipeline_of
from tests.support.samples import chat, noise, turn, write_records
from vltrain import UserError
from vltrain.data.items import ItemReader
from vltrain.data.records.fields import NAMES
from vltrain.data.records.record import Record
from vltrain.training.tasks import task_named

GOOD = chat(["Hi"], "Hello")


@pytest.fixture(scope="module")
def pipeline(tiny):
    return pipeline_of(tiny("idefics3"))


@pytest.fixture
def load(pipeline, tmp_path):
    def load(*records, max_length=2048, truncate=False, skip=False):
        return dataset_of(pipeline, write_records(tmp_path / "data.jsonl", records), "sft", max_length, truncate, skip)

    return load


def tagged(question, **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "ok"}], **fields}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("{'messages': []}", "not valid JSON"),
        ('{"words": "hi"}', 'no "messages"'),
        (chat(["No answer"]), "nothing to learn from. Add an assistant"),
        ([{"role": "usr", "content": "Hi"}], r"unknown role 'usr'. Did you mean 'user'\?"),
        ([{"role": "user"}], "is None. Give a string"),
        (tagged("<image>", images=["gone.png"]), "gone.png does not exist. Correct its path"),
        (tagged("<image>", images=["data.jsonl"]), "damaged, or is not an image. Replace it"),
        (tagged("<image><image>", images=[noise(8, 8)]), "more <image> tags .* than the 1 image"),
        (tagged("<image>", images=[noise(8, 8)] * 2), "fewer <image> tags .* than the 2 image"),
        (tagged("<image>", images=["~nobody0/a.png"]), "a.png does not exist"),
        (tagged("<video>", videos=["A" * 9000]), "does not exist"),
        (tagged("<image>", scan="a.jpg"), '"scan" looks like media, but is not read'),
        (tagged("Hi", tools=[{"title": "f"}]), "tools must be a list"),
        (tagged("Hi", audios=["a.wav"]), "has audio"),
        ({"question": "Hi", "prompt": "Ho", "answer": "x"}, 'both "question" and "prompt". Keep one'),
        ({"question": "Hi", "answer": "x", "scan": "a.jpg"}, '"scan" looks like media'),
        ({"question": "Hi", "answer": "x", "choices": "x or y"}, '"choices" is not read'),
        (tagged("What?", file_name="a.jpg"), '"file_name" looks like media'),
        ({"question": "Hi", "answer": "x", "image": "a.jpg", "image_2": "b.jpg"}, '"image_2" looks like media'),
        ({"user": "bob", "text": "A good pump", "label": 1}, '"text" is not read'),
        ({"image": noise(8, 8), "text": "What?", "answer": None}, "nothing to learn from"),
        ({"question": "", "answer": "x"}, "empty"),
        ({"ask": "Hi", "reply": "x"}, "its fields are ask, reply. Name its columns"),
        (tagged("<image_01>", image={"<image_00>": "a.png"}), "<image_01> names no image"),
        (
            chat(["long " * 500], "ok"),
            r"more than data.max_length \(2048\). Raise data.max_length, or set data.too_long",
        ),
    ],
)
def test_a_bad_record_names_its_file_line_and_cure(load, record, message):
    with pytest.raises(UserError, match=f"data.jsonl:3: .*{message}"):
        load(GOOD, "", record)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_half_written_image_is_found_before_training(load, tmp_path, suffix):
    noise(200, 200).save(path := tmp_path / f"half.{suffix}")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"data.jsonl:1: .*half.{suffix} is damaged"):
        load(tagged("<image>", images=[path.name]))


def test_tags_and_typed_parts_are_the_same_record(load):
    image = noise(40, 20)
    dataset = load(chat([image, "What?"], "ok"), tagged("<image>What?", images=[image]), tagged("What?", image=image))
    first, *others = (dataset.item(index).sequences[0].tokens.tolist() for index in range(3))
    assert others == [first, first]


@pytest.mark.parametrize("key", ["completion", "chosen"])
def test_a_prompt_with_its_answer_trains_only_the_answer(load, pipeline, key):
    dataset = load({"prompt": [*GOOD, *chat(["More?"])], key: [turn("assistant", "Yes")]})
    encoded = dataset.item(0).sequences[0]
    assert pipeline.vocabulary.decode(encoded.tokens[encoded.trained].tolist(), True) == " Yes"


def test_truncation_never_cuts_an_image(load, pipeline):
    """At every limit the record is refused, or keeps all of its image and part of an answer."""
    record = [*chat(["Hi"], "Hello"), *chat([noise(20, 8), "What is it?"], "noise")]
    whole, kept = example(pipeline, record), 0
    for limit in range(1, len(whole)):
        try:
            dataset = load(record, max_length=limit, truncate=True)
        except UserError as error:
            assert "data.jsonl:1" in str(error) and "never cut" in str(error)
            assert limit <= whole.spans[-1].start + whole.spans[-1].length
        else:
            encoded = dataset.item(0).sequences[0]
            assert encoded.tokens.tolist() == whole.tokens[:limit].tolist()
            assert encoded.spans == whole.spans and limit > whole.spans[-1].start + whole.spans[-1].length
            kept += 1
    assert kept > 10


def test_truncation_that_removes_the_answer_is_reported(load):
    long = chat(["a long question " * 3], "ok")
    with pytest.raises(UserError, match=r"data.jsonl:1: .*removes the whole answer"):
        load(long, max_length=16, truncate=True)
    with pytest.raises(UserError, match=r"data.jsonl has nothing to learn from. All 2 records were skipped"):
        load(long, long, max_length=16, truncate=True, skip=True)
    with pytest.raises(UserError, match=r"data.jsonl has nothing to learn from. Add records"):
        load()


WORDS = st.sampled_from(["role", "content", "type", "text", "image", "image_url", "url", "user", "assistant", "weight"])
JSON = st.recursive(
    st.none() | st.integers(0, 2) | WORDS | st.just("<image>"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(st.lists(st.fixed_dictionaries({"role": WORDS, "content": JSON}) | JSON, max_size=3), JSON)
def test_any_record_gives_turns_or_a_message(tmp_path_factory, messages, images):
    record = Record(tmp_path_factory.getbasetemp() / "x.jsonl", 1, json.dumps({"messages": messages, "images": images}))
    try:
        assert record.conversation()
    except UserError as error:
        assert str(error).endswith((".", "?"))


FIELDS = st.sampled_from([*NAMES, "from", "value", "role", "content", "path", "bbox", "ref", "name", "<image_00>"])
ANYTHING = st.recursive(
    st.none() | st.integers(0, 2) | st.floats() | WORDS | st.sampled_from(["<image>", "[]", "function_call", "<bbox>"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
)


@settings(max_examples=400)
@given(
    st.sampled_from([{}, tagged("Hi"), {"question": "Hi"}]),
    st.dictionaries(FIELDS, ANYTHING, max_size=3),
    st.booleans(),
)
def test_any_fields_give_an_item_or_a_message(pipeline, base, fields, is_pair):
    record = Record(Path("x.jsonl"), 1, json.dumps({**base, **fields}))
    with suppress(UserError):
        item = ItemReader(task_named("dpo" if is_pair else "sft").records, pipeline, 2048, False).read(record)
        assert all(len(rows) for rows in item.rows)
