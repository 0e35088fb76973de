"""The settings of a fit, their presets, and the errors that name a wrong setting."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from mlp_select import limits
from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import PathLike
from mlp_select.files.yaml_files import read_yaml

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


_Width = Annotated[int, Field(ge=1, le=4096)]


class Config(BaseModel):
    """The size of the network and the settings of training. It is immutable.

    Args:
        **settings: Any of the keys that docs/training.md explains. The others keep their defaults.

    Raises:
        InputError: A key is unknown, or its value is not allowed.

    >>> Config(max_macs=7000).replace(blocks="32x16").blocks
    ((32, 16),)
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # The network. None lets `max_macs` decide.
    blocks: tuple[tuple[_Width, _Width], ...] | None = Field(None, max_length=limits.BLOCKS - 2)
    encoder: bool | None = None
    max_macs: int | None = Field(None, ge=12, le=limits.WEIGHTS // 2)
    ranges: bool = True

    # The kernels.
    max_kernels: int | None = Field(None, ge=1)
    keep_kernels: bool = False
    require_parameters: bool = True

    # The teacher.
    samples: int = Field(60_000, ge=0, le=2_000_000)
    trees: int = Field(90, ge=1, le=2000)

    # The optimiser and the loss.
    steps: int | None = Field(None, ge=1, le=10_000_000)
    batch_size: int = Field(256, ge=1, le=65_536)
    learning_rate: float = Field(0.01, gt=0)
    weight_decay: float = Field(0.2, ge=0)
    temperature: float = Field(0.02, gt=0)
    regret_weight: float = Field(20.0, ge=0)
    seed: int = Field(0, ge=0, lt=2**32)

    # The score that `train` reports.
    holdout: float = Field(0.2, ge=0, lt=1)
    folds: int | None = Field(None, ge=2, le=100)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise faults_of(Config, error) from None

    @field_validator("blocks", mode="before")
    @classmethod
    def _blocks_from_text(cls, value: Any) -> Any:
        """Read `64x64,64x32` or `none`, as typed in a flag. One number is a square block."""
        if isinstance(value, str):
            value = (
                [] if value.strip().lower() in ("", "none") else re.split(r"[,\s]+", value.strip())
            )
        if not isinstance(value, list | tuple):
            return value
        pairs = (str(x).lower().split("x") if isinstance(x, str | int) else x for x in value)
        return [pair * 2 if isinstance(pair, list) and len(pair) == 1 else pair for pair in pairs]

    @field_validator("*", mode="before")
    @classmethod
    def _no_flag_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse `steps: yes`, which pydantic would read as 1."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("must be a number")
        return value

    def replace(self, **changes: Any) -> "Config":
        """Return a copy with these settings changed."""
        return Config(**{**self.model_dump(), **changes})


def presets() -> dict[str, Path]:
    """Return the file of each preset. An installed package carries the configs/ folder inside."""
    package = Path(__file__).parents[1]
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: PathLike) -> Config:
    """Read a config.

    Args:
        source: The path of a YAML file, or the name of a preset.

    Returns:
        The config.

    Raises:
        InputError: There is no such file or preset, or a setting is not allowed.

    >>> load_config("small").max_macs
    7000
    """
    path = Path(source) if Path(source).is_file() else presets().get(str(source))
    if path is None:
        raise InputError(f"{source}: neither a file nor a preset ({', '.join(presets())})")
    with within(path):
        settings = read_yaml(path, limit=limits.CONFIG_BYTES)
        if not isinstance(settings, dict | None):
            raise InputError(f"a config must be a mapping of settings, found {quote(settings)}")
        return Config(**{str(key): value for key, value in (settings or {}).items()})
