"""The base of every group of settings, and the types that they share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from vlmexp.errors import VlmexpError, suggest


def absolute(path: str) -> str:
    """So that a stored config means the same files from any folder."""
    return str(Path(path).expanduser().absolute())


def _names(value: Any) -> Any:
    """A list, one name, or names between bars as Ovis writes them."""
    return value.split("|") if isinstance(value, str) else value or []


Location = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
Names = Annotated[list[str], BeforeValidator(_names)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


def validate_section(section: type[Section], settings: Mapping[str, Any], prefix: str) -> Any:
    """Settings whose names and types the main schema does not know."""
    for name in settings.keys() - section.model_fields.keys():
        hint = suggest(name, section.model_fields) if section.model_fields else "This model has none."
        raise VlmexpError(f"Unknown option '{prefix}.{name}'. {hint}")
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        raise VlmexpError(explain(f"{prefix}.{fault['loc'][0]}", fault)) from None


def explain(key: str, fault: Any) -> str:
    if fault["type"] == "missing":
        return f"{key} is not set."
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}."
    if fault["type"] == "literal_error":
        choices = fault["ctx"]["expected"].replace(" or ", ", ").replace("'", "").lower().split(", ")
        return f"{key} cannot be {fault['input']!r}. {suggest(fault['input'], choices)}"
    return f"{key} cannot be {fault['input']!r}. {fault['msg'].replace('Input', 'It')}."
