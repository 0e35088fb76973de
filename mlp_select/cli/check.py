"""`mlp-select check`."""

import math
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mlp_select.cli import flags, output, tune
from mlp_select.errors import InputError, option


@flags.with_groups(options={**flags.MODEL, **flags.BENCH})
def check(
    folder: Annotated[Path, Argument(help="A folder that tune wrote, or a deployed library.")],
    options: dict[str, Any],
    sources: Annotated[
        list[str] | None,
        Argument(help="The workload, as for tune. [default: the one that FOLDER was tuned for]"),
    ] = None,
    min_speedup: Annotated[
        float | None,
        Option(
            help="Exit with 1 if the workload's speed-up is below this. "
            "[default: if the library is clearly slower]"
        ),
    ] = None,
    library: Annotated[
        Path | None, Option(help="The install. [default: the one that FOLDER was made from]")
    ] = None,
    workspace: Annotated[
        str | None, Option(help="Bytes, or as 64MiB. [default: FOLDER's, or a log's if less]")
    ] = None,
    problem_type: Annotated[
        str | None, Option(help="Check only this one, such as 'TN bf16'. A size list needs it.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Time a tuned library against the stock one again. This changes nothing."""
    if min_speedup is not None and not 0 < min_speedup < math.inf:
        raise InputError(f"{option('min_speedup')} must be above 0, found {min_speedup}")
    tune.keep_jax_off_the_gpu()

    from mlp_select.tuning.job.check import check_tuned

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # It ends the bench too.
    try:
        result = check_tuned(
            folder,
            sources or None,
            progress=lambda text: print(text, file=sys.stderr),
            **flags.given(library=library, workspace=workspace, problem_type=problem_type),
            **options,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    failures = result.failures(min_speedup)
    if json:
        gate = {"min_speedup": min_speedup, "passed": not failures, "failures": failures}
        output.print_json(result.to_dict() | gate)
    else:
        tune.print_result(result.to_dict())
    for failure in failures:
        print(failure, file=sys.stderr)
    if failures:
        raise Exit(1)
