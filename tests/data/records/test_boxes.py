"""Boxes in an image's own pixels, as each family takes them, and back."""

import logging

import pytest
from PIL import Image

from tests.support.data import dataset_of, said
from tests.support.models.ours import pipeline_of
from tests.support.samples import write_records
from vltrain import Boxes, UserError
from vltrain.inputs.boxes import MINICPM_STYLE, Frame

BOX = [224, 224, 672, 672]


@pytest.fixture
def written(tiny, tmp_path):
    def written(name, record, tokens=64, **reading):
        dataset = dataset_of(
            pipeline_of(tiny(name), max_image_tokens=tokens),
            write_records(tmp_path / "x.jsonl", [record]),
            max_length=9999,
            **reading,
        )
        return [turn.text for turn in dataset.item(0).conversations[0]]

    Image.new("RGB", (896, 896)).save(tmp_path / "square.png")
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (800, 400)).save(tmp_path / "turned.jpg", exif=exif)
    return written


def grounded(box=BOX, images=("square.png",), **more):
    return said("Find the <ref-object>.", "<bbox>", images=images, objects={"ref": ["crack"], "bbox": [box], **more})


@pytest.mark.parametrize(
    ("name", "question", "answer"),
    [
        ("qwen2_vl", "<|object_ref_start|>crack<|object_ref_end|>", "<|box_start|>(250,250),(750,750)<|box_end|>"),
        ("qwen3_vl", "crack", "[250, 250, 750, 750]"),
        ("idefics3", "crack", "[250, 250, 750, 750]"),
    ],
)
def test_thousandths(written, tiny, tmp_path, name, question, answer):
    assert written(name, grounded()) == [f"Find the {question}.", answer]
    assert written(name, grounded([0.25, 0.25, 0.75, 0.75], bbox_type="norm1"))[1] == answer
    boxes = Boxes(tiny(name))
    assert boxes.to_pixels(f"Here: {answer}", tmp_path / "square.png") == [tuple(BOX)]
    assert boxes.to_model(BOX, tmp_path / "square.png") == answer


def test_pixels_of_the_resized_image(written, tiny, tmp_path):
    tokens = (448 // pipeline_of(tiny("qwen2_5_vl")).processor.side) ** 2
    assert written("qwen2_5_vl", grounded(), tokens)[1] == "[112, 112, 336, 336]"
    record = said(
        "Box it.", '[{"bbox_2d": [224,224,672,672], "point_2d": [0, 896.0], "size": [3, 4]}]', image="square.png"
    )
    converted = '[{"bbox_2d": [112, 112, 336, 336], "point_2d": [0, 448], "size": [3, 4]}]'
    assert written("qwen2_5_vl", record, tokens, boxes="pixels")[1] == converted
    assert Boxes(tiny("qwen2_5_vl"), tokens).to_pixels(converted, tmp_path / "square.png") == [tuple(BOX), (0, 896)]


def test_boxes_in_text_stay_unless_asked_but_not_in_silence(written, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vltrain"), "propagate", True)
    answer = f'{{"bbox_2d": {BOX}}}'
    assert written("qwen3_vl", said("Box it.", answer, image="square.png"))[1] == answer
    assert "Set data.boxes" in caplog.text


def test_a_box_is_of_its_own_upright_image(written):
    record = grounded([100, 200, 400, 800], ("square.png", "turned.jpg"), image_id=[1])
    assert written("qwen3_vl", record)[1] == "[250, 250, 1000, 1000]"


def test_minicpm():
    assert MINICPM_STYLE.written(Frame((896, 896), (1000, 1000)).to_model(BOX)) == "<box>250 250 750 750</box>"
    assert MINICPM_STYLE.found_in("<ref>a</ref><box>1 2 3 4</box> <point>5 6</point>") == [[1, 2, 3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (grounded([0, 0, 1000, 10]), "doesn't lie in an image of 896 x 896"),
        (grounded([500, 500, 40, 40]), "left, top, right and bottom"),
        (grounded([1, 2, 3]), "neither"),
        (grounded(image_id=[1]), "for image 1"),
        (grounded(ref=["a", "b"]), "fewer <ref-object> tags"),
        (grounded(bbox=[]), "more <bbox> tags"),
        (said("Box it.", str(BOX), images=["square.png"] * 2), "any of the images"),
    ],
)
def test_a_bad_box_is_named(written, record, message):
    with pytest.raises(UserError, match=message):
        written("qwen3_vl", record, boxes="pixels")
