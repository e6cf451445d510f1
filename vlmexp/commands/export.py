"""`vlmexp export`."""

from pathlib import Path

from vlmexp.config.schema import Config
from vlmexp.errors import VlmexpError
from vlmexp.runs import Run


def export(config: Config, run: Run, target: Path, adapter: bool, push_to: str | None, public: bool) -> None:
    if target.exists() or target.is_symlink():
        raise VlmexpError(f"{target} exists already, and an export never overwrites.")

    from vlmexp.weights.export import export_adapter, export_merged
    from vlmexp.weights.hub import upload

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if adapter:
            export_adapter(run, config, target)
            print(f"Wrote the adapter, in its base's module names, to {target}")
        else:
            print(f"Wrote {target} and reloaded it: {export_merged(run, config, target)}")
    except OSError as error:
        raise VlmexpError(f"{target} cannot be written: {error.strerror or error}.") from error
    if push_to:
        print(f"Uploaded it, {'public' if public else 'private'}, to {upload(target, push_to, public)}")
