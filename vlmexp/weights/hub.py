"""Uploading an export to the Hugging Face hub, which happens only on request."""

from pathlib import Path

from huggingface_hub import HfApi

from vlmexp.errors import VlmexpError, first_line


def upload(folder: Path, repository: str, public: bool) -> str:
    """To a new repository only: an existing one could be public, or hold other work."""
    api = HfApi()
    try:
        created = api.create_repo(repository, private=not public, exist_ok=False)
        api.upload_folder(repo_id=created.repo_id, folder_path=folder, commit_message="Upload from vlmexp")
    except Exception as error:  # the hub's own errors and those of its HTTP client share no base
        raise VlmexpError(
            f"The export in {folder} is complete, but it was not uploaded to {repository}: {first_line(error)}. "
            "The name must be new, and `hf auth login` must have been run. `hf upload` can send the folder later."
        ) from error
    return str(created)
