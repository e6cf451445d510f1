"""What `data.train` and its like name, resolved to the files that hold the rows."""

import glob
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmexp.config.data import FUNCTION_PREFIXES, Columns, DataConfig, Reading, SourceConfig
from vlmexp.data.folders import find_split
from vlmexp.data.layouts import Layout
from vlmexp.data.readers import read_rows
from vlmexp.data.registries import Entry, read_registry
from vlmexp.errors import VlmexpError, suggest
from vlmexp.plugins import load_plugin

BUILTIN = {
    "invoices": "vlmexp.data.invoices.invoice_rows",
    "shapes": "vlmexp.data.shapes.question_rows",
    "shape_captions": "vlmexp.data.shapes.caption_rows",
    "unseen_shapes": "vlmexp.data.shapes.unseen_question_rows",
}


@dataclass(frozen=True)
class Source:
    """Rows that are read in one way and drawn at one rate."""

    name: str
    files: tuple[Path, ...]  # none if a function yields the rows
    layout: Layout
    image_roots: tuple[Path, ...]  # relative paths start from the first of these that has any of them
    weight: float = 1.0
    rows_per_epoch: int | None = None  # in place of all its rows

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Each with its origin."""
        if not self.files:
            yield from ((f"{self.name}:{number}", row) for number, row in enumerate(self._function()(), 1))
        earlier = 0
        for path in self.files:
            count = 0
            for count, (place, row) in enumerate(read_rows(path, self.layout), 1):
                # Arrow files are those of `datasets`, whose users know a row by its place in the split.
                yield f"{self.name}:row {earlier + count}" if path.suffix == ".arrow" else f"{path}:{place}", row
            earlier += count

    def _function(self) -> Any:
        kind, _, name = self.name.partition(":")
        if kind == "builtin" and name not in BUILTIN:
            raise VlmexpError(f"There is no data called '{self.name}'. {suggest(name, BUILTIN)}")
        return pkgutil.resolve_name(BUILTIN[name]) if kind == "builtin" else load_plugin(name, "data")


def find_sources(config: DataConfig, role: str) -> list[Source]:
    """`role` is train, val or test."""
    given: Any = config.train if getattr(config, role) == "auto" else getattr(config, role)
    shared = {name: getattr(config, name) for name in Reading.model_fields} | {
        "split": getattr(config, f"{role}_split")
    }
    sources = []
    for item in [given] if isinstance(given, str) else given:
        own = SourceConfig(path=item) if isinstance(item, str) else item
        unset = {name: value for name, value in shared.items() if getattr(own, name) in (None, [], Columns())}
        sources += _resolve(own.model_copy(update=unset), config, role)
    return sources


def _resolve(given: SourceConfig, config: DataConfig, role: str) -> list[Source]:
    layout = Layout(given.columns, given.instruction, given.caption_template, config.require_image)
    path, name = Path(given.path), given.path
    if name.startswith(FUNCTION_PREFIXES):
        return [Source(name, (), layout, (Path(given.image_root or Path.cwd()),), given.weight)]
    if path.is_file() and (entries := read_registry(path, given.names, config.mixture_unit, layout)) is not None:
        return [_source(entry, given, role) for entry in entries]
    return [_source(Entry(name, layout, split=given.split, subset=given.subset), given, role)]


def _source(entry: Entry, given: SourceConfig, role: str) -> Source:
    path, name, layout = Path(entry.path), entry.path, entry.layout
    if path.is_file():
        files = [path]
    elif path.is_dir() or not path.is_absolute():  # a hub id stays relative
        split, files = find_split(entry.path, entry.subset, entry.split, role)
        name = f"{name}[{split}]" if split else name
    elif not (files := sorted(map(Path, glob.glob(entry.path)))):  # noqa: PTH207
        raise VlmexpError(f"The data file {path} does not exist.")
    if files[0].stem == "metadata":  # an image folder
        layout = replace(layout, image_names=(*layout.image_names, "file_name", "file_names"))
    folder = path if path.is_dir() and files[0].suffix == ".arrow" else files[0].parent
    # LLaVA keeps its pictures in `images`, and XComposer names them from the folder above.
    roots = (*entry.image_roots, folder, folder / "images", folder.parent)
    roots = (Path(given.image_root),) if given.image_root else tuple(dict.fromkeys(roots))
    return Source(name, tuple(files), layout, roots, given.weight * entry.weight, entry.rows_per_epoch)
