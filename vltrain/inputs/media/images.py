"""The one image loader: upright, transparency on white, eight bits, first frame."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vltrain.errors import UserError

pillow_heif.register_heif_opener()

# Named one by one, since some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
MAX_PIXELS = 80_000_000
_PNG_ORIENTATIONS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class ImageSource:
    """An image as a file, as encoded bytes, or already in memory. Nothing is decoded until it is needed."""

    kind = "image"

    def __init__(
        self, data: Path | bytes | Image.Image, max_pixels: int = MAX_PIXELS, max_side: int | None = None
    ) -> None:
        """An image of over `max_pixels` is refused by its header, and one wider or taller than `max_side` is shrunk."""
        self.data, self.max_pixels, self.max_side = data, max_pixels, max_side

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else "<inline image>"

    @property
    def size(self) -> tuple[int, int]:
        return self._shrunk(*self.full_size)

    @cached_property
    def full_size(self) -> tuple[int, int]:
        """Upright width and height, from the header."""
        with self._open() as image:
            # Pillow's TIFF reader reports the upright size by itself.
            turned = image.format != "TIFF" and self._orientation(image) in (5, 6, 7, 8)
            if not image.width or not image.height:
                raise ValueError("it has no pixels")
            return image.size[::-1] if turned else image.size

    def _orientation(self, image: Image.Image) -> int | None:
        # Pillow decodes a whole PNG to look for metadata behind its pixels.
        if image.format == "PNG" and not isinstance(self.data, Image.Image):
            content = self.data.read_bytes() if isinstance(self.data, Path) else self.data
            if not any(content.rfind(mark) > content.find(b"IDAT") for mark in _PNG_ORIENTATIONS):
                return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return image.getexif().get(ExifTags.Base.Orientation)

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        factor = min(1.0, (self.max_side or math.inf) / max(width, height))
        return max(1, round(width * factor)), max(1, round(height * factor))

    def load(self) -> Image.Image:
        with self._open() as image:
            image.load()
            upright = _to_rgb(ImageOps.exif_transpose(image))
            return upright.resize(self._shrunk(*upright.size), Image.Resampling.BICUBIC) if self.max_side else upright

    def check(self) -> None:
        """Catch a half-written file, whose header reads well, without decoding the files that end as they should."""
        with self._open() as image:
            ending = _ENDINGS.get(image.format or "")
            if ending and isinstance(self.data, Path):
                with self.data.open("rb") as file:
                    file.seek(-len(ending), io.SEEK_END)
                    if file.read() != ending:
                        image.load()

    def digest(self) -> bytes:
        if isinstance(self.data, Image.Image):
            return hashlib.sha256(f"{self.size}".encode() + self.load().tobytes()).digest()
        with self._faults():
            digest = hashlib.sha256(self.data.read_bytes() if isinstance(self.data, Path) else self.data).digest()
        return hashlib.sha256(f"{self.max_side}".encode() + digest).digest() if self.max_side else digest

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        with self._faults():
            if isinstance(self.data, Image.Image):
                yield self.data
            else:
                Image.init()
                formats = [name for name in FORMATS if name in Image.OPEN]
                with Image.open(
                    self.data if isinstance(self.data, Path) else io.BytesIO(self.data), formats=formats
                ) as image:
                    if image.width * image.height > self.max_pixels:
                        raise Image.DecompressionBombError(
                            f"{image.width} x {image.height} pixels, where the limit is {self.max_pixels:,}"
                        )
                    yield image

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UserError(f"the image {self} does not exist. Correct its path.") from None
        except UnidentifiedImageError:
            raise UserError(
                f"{self} is damaged, or is not an image. Replace it with one of {', '.join(FORMATS)}."
            ) from None
        except Image.DecompressionBombError as error:
            raise UserError(f"the image {self} is too large ({error}). Scale it down.") from None
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise UserError(f"the image {self} is damaged or unreadable ({error}). Replace it.") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    grey = np.rint(np.clip(values * (255 / white), 0, 255)).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
