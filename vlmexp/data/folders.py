"""The files of one split of an image folder, a saved data set or one on the hub."""

from collections.abc import Collection
from pathlib import Path

from vlmexp.errors import VlmexpError, first_line, suggest

USUAL_SPLITS = {"train": ("train",), "val": ("validation", "val", "valid", "dev"), "test": ("test",)}
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def find_split(name: str, subset: str | None, split: str | None, role: str) -> tuple[str | None, list[Path]]:
    """The split that was chosen, if there is a choice, and its files."""
    folder = Path(name)
    if own := [folder / file for file in METADATA if (folder / file).is_file()]:
        return None, own[:1]
    if splits := {path.parent.name: path for file in reversed(METADATA) for path in folder.glob(f"*/{file}")}:
        split = _choose(name, sorted(splits), split, role)
        return split, [splits[split]]

    import datasets
    from datasets.exceptions import DatasetsError

    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            builder = datasets.load_dataset_builder(name, subset)
            if folder.is_dir() and builder.name in ("json", "csv"):  # `datasets` would read the answer 007 as 7
                files = {str(key): value for key, value in builder.config.data_files.items()}
                split = _choose(name, files, split, role)
                return split, list(map(Path, files[split]))
            builder.download_and_prepare()
            loaded = builder.as_dataset()
    except (OSError, ValueError, DatasetsError) as error:
        what = "a folder that cannot be read as a data set" if folder.is_dir() else "no file, and the hub refused it"
        raise VlmexpError(f"The data '{name}' is {what}: {first_line(error)}") from error
    split = _choose(name, loaded, split, role) if isinstance(loaded, dict) else None
    if not (stored := (loaded[split] if split else loaded).cache_files):
        raise VlmexpError(f"The data '{name}' has no rows.")
    return split, [Path(file["filename"]) for file in stored]


def _choose(name: str, splits: Collection[str], wanted: str | None, role: str) -> str:
    if found := [split for split in ([wanted] if wanted else USUAL_SPLITS[role]) if split in splits]:
        return found[0]
    if not wanted and len(splits) == 1:
        return next(iter(splits))
    wanted = wanted or USUAL_SPLITS[role][0]
    raise VlmexpError(f"The data '{name}' has no split '{wanted}' (data.{role}_split). {suggest(wanted, splits)}")
