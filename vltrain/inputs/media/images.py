"""The one image loader: upright, transparency on white, eight bits, each page, an animation's first frame."""

import copy
import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import pillow_heif
from PIL import Image, UnidentifiedImageError

from vltrain.errors import UserError
from vltrain.inputs.media import pdf
from vltrain.inputs.media.depth import UnclearDepth, upright_in_eight_bits
from vltrain.inputs.media.headers import Page, pages_of
from vltrain.inputs.media.suffixes import cure_for_absent
from vltrain.platform.lfs import POINTER_START, refuse_lfs_pointer

pillow_heif.register_heif_opener()

# Named one by one, since some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
MAX_PIXELS = 80_000_000
MAX_PAGES = 64
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass
class _Header:
    """The pages of a file share one."""

    pages: dict[int, Page]  # those that were asked for, by their number from 1
    is_pdf: bool
    is_single: bool  # known to be the file's only page
    digest: bytes | None = None  # of a file with several pages, once it is needed


class ImageSource:
    """An image as a file, as encoded bytes, or already in memory. Nothing is decoded until it is needed."""

    kind = "image"
    page = 0  # its place among the sources that `pages` gave
    bit_depth: int | None = None  # how many bits of a deep image's values are in use, if the user has said

    def __init__(
        self,
        data: Path | bytes | Image.Image,
        max_pixels: int = MAX_PIXELS,
        max_side: int | None = None,
        numbers: Sequence[int] = (),
    ) -> None:
        """An image of over `max_pixels` is refused by its header, and one wider or taller than `max_side` is shrunk.

        `numbers` chooses pages of a TIFF or PDF, from 1. A source that has several is used through `pages`.
        """
        self.data, self.max_pixels, self.max_side, self.numbers = data, max_pixels, max_side, numbers
        self._known: _Header | None = None

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else "<inline image>"

    def pages(self) -> list["ImageSource"]:
        """A source for each. A file that can't be read stays one source, which says why when it is used."""
        try:
            header = self._header()
        except UserError:
            return [self]
        if header.is_single:
            return [self]
        sources = [copy.copy(self) for _ in header.pages]
        for place, number in enumerate(header.pages):
            sources[place].page, sources[place].numbers = place, (number,)
        return sources

    @property
    def selection(self) -> str:
        """Which part of the file this is. Empty for all of it."""
        is_whole = not self.numbers or (self._known and self._known.is_single)
        return "" if is_whole else f"page {', '.join(map(str, self.numbers))}"

    @property
    def size(self) -> tuple[int, int]:
        """Of what `load` gives."""
        page = self._page()
        width, height = (length * stretch for length, stretch in zip(page.size, page.stretch, strict=True))
        factor = min(1.0, (self.max_side or math.inf) / max(width, height))
        return max(1, round(width * factor)), max(1, round(height * factor))

    @property
    def full_size(self) -> tuple[int, int]:
        """Upright width and height, from the header."""
        return self._page().size

    @property
    def is_pdf(self) -> bool:
        return self._header().is_pdf

    def load(self) -> Image.Image:
        page = self._page()
        with self._file() as file:
            if self._header().is_pdf and not isinstance(self.data, Image.Image):
                image = pdf.render(self.data, str(self), page.frame)
            else:
                image = upright_in_eight_bits(lambda: self._open(file, page.frame), file, self.bit_depth)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
            return image if self.size == page.size else image.resize(self.size, Image.Resampling.BICUBIC)

    def check(self) -> None:
        """Catch a half-written file, whose header reads well, without decoding the files that end as they should."""
        if self._page().is_suspect:
            self.load()

    def digest(self) -> bytes:
        if isinstance(self.data, Image.Image):
            return hashlib.sha256(f"{self.size}".encode() + self.load().tobytes()).digest()
        shared = self._known if self.selection else None
        if not (digest := shared and shared.digest):
            with self._file():
                digest = hashlib.sha256(self.data.read_bytes() if isinstance(self.data, Path) else self.data).digest()
            if shared:
                shared.digest = digest
        settings = f"{self.max_side or ''}{self.selection}" + (f" of {self.bit_depth} bits" if self.bit_depth else "")
        return hashlib.sha256(settings.encode() + digest).digest() if settings else digest

    def _page(self) -> Page:
        pages = self._header().pages
        if len(pages) == 1:
            return next(iter(pages.values()))
        if len(self.numbers) != 1:
            raise UserError(f"{self} has {len(pages)} pages, where one image is needed. Give one page as an image.")
        return pages[self.numbers[0]]

    def _header(self) -> _Header:
        """All that is needed before the pixels, from one opening of the file."""
        if self._known is None:
            with self._file() as file:
                self._known = self._read_header(file)
        return self._known

    def _read_header(self, file: BinaryIO | None) -> _Header:
        most = max(self.numbers, default=MAX_PAGES) + 1
        try:
            image = self._open(file)
        except UnidentifiedImageError:
            assert file and not isinstance(self.data, Image.Image)
            if not pdf.is_pdf(file):
                raise self._unidentified(file) from None
            found = [Page(size, frame) for frame, size in enumerate(pdf.page_sizes(self.data, str(self), most))]
            is_pdf = is_document = True
        else:
            found, is_pdf, is_document = pages_of(image, file, most), False, bool(file) and image.format == "TIFF"
        # Beside an image that has no pages, a page's number says where it came from.
        numbers = self.numbers if self.numbers and is_document else range(1, len(found) + 1)
        if len(numbers) > MAX_PAGES:
            raise UserError(
                f"{self} gives over {MAX_PAGES} pages, which is the limit. Split it, or choose some of its pages, as "
                'in "pages": [1, 2].'
            )
        if max(numbers) > len(found):
            raise UserError(f"{self} has {len(found)} page(s), and so no page {max(numbers)}. Count them from 1.")
        pages = {number: found[number - 1] for number in numbers}
        for page in pages.values():
            self._check_pixels(page.size[0] * page.stretch[0], page.size[1] * page.stretch[1])
        return _Header(pages, is_pdf, len(found) == 1)

    def _open(self, file: BinaryIO | None, frame: int = 0) -> Image.Image:
        if file is None:
            assert isinstance(self.data, Image.Image)
            return self.data
        image = Image.open(file, formats=_formats())
        if frame:
            image.seek(frame)
        self._check_pixels(*image.size)
        return image

    def _check_pixels(self, width: int, height: int) -> None:
        if not width or not height:
            raise ValueError("it has no pixels")
        if width * height > self.max_pixels and not isinstance(self.data, Image.Image):
            raise Image.DecompressionBombError(f"{width} x {height} pixels, where the limit is {self.max_pixels:,}")

    def _unidentified(self, file: BinaryIO) -> UserError:
        file.seek(0)
        refuse_lfs_pointer(start := file.read(len(POINTER_START)), str(self))
        if start.startswith(_TIFF_STARTS):
            return UserError(
                f"{self} is a TIFF that is damaged, or whose values can't be read, such as 64-bit ones, floats in "
                "colour, or many bands. Replace it with a grey or RGB image of 8 or 16 bits."
            )
        return UserError(f"{self} is damaged, or is not an image. Replace it with one of {', '.join(FORMATS)}, PDF.")

    @contextmanager
    def _file(self) -> Iterator[BinaryIO | None]:
        """None for an image in memory."""
        try:
            if isinstance(self.data, Image.Image):
                yield None
            else:
                with self.data.open("rb") if isinstance(self.data, Path) else io.BytesIO(self.data) as file:
                    yield file
        except UserError:
            raise
        except UnclearDepth as error:
            raise UserError(f"the image {self} {error}") from None
        except FileNotFoundError:
            raise UserError(f"the image {self} does not exist. {cure_for_absent(Path(str(self)), 'image')}") from None
        except Image.DecompressionBombError as error:
            raise UserError(f"the image {self} is too large ({error}). Scale it down.") from None
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise UserError(f"the image {self} is damaged or unreadable ({error}). Replace it.") from None


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]
