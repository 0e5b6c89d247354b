"""Images load as a person sees them."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.samples import noise
from vltrain import UserError
from vltrain.inputs.media.images import ImageSource


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_sideways_photo_is_upright_before_it_is_measured(format):
    image, exif = noise(112, 56), Image.Exif()
    exif[0x0112] = 6
    source = ImageSource(saved(image, format, exif=exif))
    assert source.size == (56, 112)
    assert np.array_equal(source.load(), np.rot90(np.asarray(image), -1))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_is_white(mode):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert np.asarray(ImageSource(saved(image.convert(mode))).load()).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_sixteen_bits_are_rescaled():
    image = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert np.asarray(ImageSource(saved(image)).load())[0, :, 0].tolist() == [0, 100, 255]


def test_real_files_of_every_format(reference):
    paths = [path for path in (reference / "data/image-formats").rglob("*") if path.is_file()]
    assert len(paths) == 40
    for path in paths:
        source = ImageSource(path)
        source.check()
        assert (source.load().mode, source.load().size) == ("RGB", source.size), path
        assert path.parent.name != "exif" or source.size == (1800, 1200)


@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "BMP"]), st.integers(0, 300), st.binary(max_size=4))
def test_a_damaged_file_gives_pixels_or_a_message(format, length, tail):
    source = ImageSource(saved(noise(12, 9), format)[:length] + tail)
    try:
        assert source.load().size == source.size
    except UserError as error:
        assert "Replace it" in str(error) or "Scale it down" in str(error)
