"""Turning pydantic's errors into ours, with the key, what was expected and what was found."""

import difflib
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mlp_select.errors import InputError, quote

Model = TypeVar("Model", bound=BaseModel)


def faults_of(model: type[BaseModel], error: ValidationError) -> InputError:
    """Return one error with a line for each fault that pydantic has found."""
    lines = []
    for fault in error.errors():
        steps = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in fault["loc"])
        path = "".join(steps).lstrip(".")
        if fault["type"] == "extra_forbidden":
            close = difflib.get_close_matches(path.lower(), model.model_fields, n=1)
            lines.append(f"unknown key {path}" + (f"; did you mean {close[0]}?" if close else ""))
        elif fault["type"] == "missing":
            lines.append(f"{path} is missing")
        else:
            expected = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
            lines.append(f"{path}: {expected}, found {quote(fault['input'])}")
    return InputError("\n".join(lines))


def validate(model: type[Model], document: Any) -> Model:
    """Return the document as a `model`, or raise an `InputError` that lists its faults."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise faults_of(model, error) from None
