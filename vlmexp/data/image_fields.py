"""What a row's image field stands for: a file, an address, or the picture itself."""

import base64
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import Image

from vlmexp.data.downloads import download, public_name
from vlmexp.errors import ImageError, RowError
from vlmexp.images import MAX_BYTES, ImageRef

Field = str | bytes | Image.Image


def image_field(value: Any) -> Field:
    """A path or address as text, or the picture."""
    if isinstance(value, Mapping):  # as `datasets` and OpenAI store them
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), None)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.strip() if isinstance(value, str) else value
    if not isinstance(value, Field) or value in ("", b"") or (isinstance(value, str) and "\0" in value):
        raise RowError(f"an image must be a path, an address or bytes, not {value!r:.60}")
    if isinstance(value, str) and value.startswith("data:"):
        header, _, content = value.partition(",")
        if len(content) * 3 / 4 > MAX_BYTES:
            raise ImageError(f"the embedded image is over the limit of {MAX_BYTES / 1e6:.0f} MB")
        try:
            return base64.b64decode(unquote(content) + "==")
        except ValueError as error:
            raise ImageError(f"the embedded image ({header:.40}) is not valid base64") from error
    return unquote(urlsplit(value).path) if isinstance(value, str) and value.startswith("file://") else value


def is_address(field: Field) -> bool:
    return isinstance(field, str) and field[:8].lower().startswith(("http://", "https://"))


def spellings(root: Path, name: str) -> list[str]:
    """The path as written, and as it would be had it been written on Windows or macOS."""
    names = [name]
    if "\\" in name or not name.isascii():
        names += [unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")]
    return [os.path.join(root, os.path.expanduser(name)) for name in dict.fromkeys(names)]  # noqa: PTH111, PTH118


class ImageOpener:
    """For a few images that come from no data file. Paths start from `root`, and each is read once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.opened: dict[str | bytes, ImageRef] = {}

    def __call__(self, value: Any) -> ImageRef:
        if isinstance(field := image_field(value), Image.Image):
            return ImageRef.of(field)
        if field not in self.opened:
            if isinstance(field, bytes):
                self.opened[field] = ImageRef.of(field)
            elif is_address(field):
                self.opened[field] = ImageRef.of(download(field), name=public_name(field))
            else:
                paths = list(map(Path, spellings(self.root, field)))
                self.opened[field] = ImageRef.of(next(filter(os.path.exists, paths), paths[0]))
        return self.opened[field]
