"""Images by reference: identified by their content, and decoded only when their pixels are needed."""

import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vlmexp.errors import VlmexpError, first_line

ImageSource = Path | bytes | Image.Image

# Pillow's plugins report damage through all of these.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_QUARTER_TURNS = {5, 6, 7, 8}  # EXIF orientations that swap width and height


class ImageError(VlmexpError):
    pass


@dataclass(frozen=True, slots=True)
class ImageRef:
    """Two references are equal when their content is, whatever the files are called."""

    digest: str
    size: tuple[int, int]  # width and height once upright
    source: ImageSource = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: ImageSource) -> "ImageRef":
        """Hash the content and read the header. The pixels of a file are not decoded."""
        try:
            if isinstance(source, Image.Image):
                pixels = as_seen(source)
                return cls(_digest(repr(pixels.size).encode() + pixels.tobytes()), pixels.size, pixels)
            data = _read(source)
            with Image.open(io.BytesIO(data)) as image:
                return cls(_digest(data), _upright_size(image), source)
        except _DAMAGE as error:
            raise _explain(source, error) from error

    @property
    def name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else f"sha256:{self.digest[:12]}"

    def decode(self) -> Image.Image:
        if isinstance(self.source, Image.Image):
            return self.source
        try:
            data = _read(self.source)
            # New pixels under the old digest would poison the feature cache for every later run.
            if _digest(data) != self.digest:
                raise ImageError(f"image {self.name} changed after the data was read")
            with Image.open(io.BytesIO(data)) as image:
                return as_seen(image)
        except _DAMAGE as error:
            raise _explain(self.source, error) from error


def as_seen(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with transparency on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255 and would turn these white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # A TIFF's size already allows for its orientation.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return (image.height, image.width) if turned else image.size


def _read(source: Path | bytes) -> bytes:
    return source.read_bytes() if isinstance(source, Path) else source


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _explain(source: ImageSource, error: Exception) -> ImageError:
    name = f"image {source}" if isinstance(source, Path) else "the embedded image"
    if isinstance(error, FileNotFoundError):
        return ImageError(f"{name} does not exist")
    if isinstance(error, UnidentifiedImageError):
        return ImageError(f"{name} is not in a known image format")
    return ImageError(f"{name} cannot be read: {first_line(error)}")
