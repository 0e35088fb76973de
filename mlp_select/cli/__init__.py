"""The command line: flags and printing only, in one module for each command.

A command imports its work when it runs, so that `--help` is quick.
"""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer
from typer import Option

from mlp_select import __version__
from mlp_select.cli import (
    check,
    deploy,
    evaluate,
    export,
    inspect,
    select,
    suggest,
    train,
    tune,
    workload,
)
from mlp_select.errors import InputError, TrainingError, naming_flags
from mlp_select.files.cache import cache_folder

app = typer.Typer(
    help="Train a small network that picks the fastest GPU kernel, hipBLASLt's or your own.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mlp-select {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


for command in (
    train.train,
    export.export,
    select.select,
    evaluate.evaluate,
    inspect.inspect,
    deploy.deploy,
    workload.workload,
    tune.tune,
    check.check,
    suggest.suggest,
):
    app.command()(command)


def main() -> None:
    """Run a command. It exits with 0, with 1 if a check has failed, or with 2 after an error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("mlp_select").handlers = [handler]
    logging.getLogger("mlp_select").propagate = False
    keep_compiled_code()
    # The imports leave a million objects and no garbage. Searching them takes a tenth of a run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        with naming_flags():
            app(prog_name="mlp-select")
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, TrainingError) as error:
        message = str(error)
    except OSError as error:
        message = ": ".join(
            map(os.fspath, filter(None, (error.filename, error.strerror or str(error))))
        )
    except MemoryError:
        message = "out of memory"
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def keep_compiled_code() -> None:
    """Turn on JAX's persistent cache, unless the user has set it. Call this before JAX is imported.

    Compiling takes longer than a small fit. Only the command line does this, because a library
    should leave JAX's settings alone.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    if (folder := cache_folder()) and os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
