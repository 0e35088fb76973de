"""`Tuner`: find the best kernel for problems as they arrive, with few timings."""

import logging
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from mlp_select import limits
from mlp_select.data.benchmarks import SKIPPED, Benchmarks
from mlp_select.data.packing import store_prior, stored_prior
from mlp_select.data.screening import impossible
from mlp_select.data.timings import TIMINGS, Record, Status, Timing, space_of
from mlp_select.data.timings_table import benchmarks_of, table_of
from mlp_select.errors import InputError, option, quote, within
from mlp_select.files.text import PathLike
from mlp_select.problems.constraints import (
    Constraints,
    applicable,
    as_constraints,
    possible,
    valid_table,
)
from mlp_select.problems.kernel import Kernel
from mlp_select.problems.kernel_list import Kernels, as_kernels
from mlp_select.problems.predicates import can_run
from mlp_select.problems.problem_type import Device, Problem
from mlp_select.problems.sizes import as_int32
from mlp_select.problems.space import GEMM, Dimension, Space, Value, values_of
from mlp_select.surrogate.belief import Belief
from mlp_select.surrogate.blas import one_blas_thread
from mlp_select.surrogate.history import Row
from mlp_select.surrogate.online import OnlineModel, digest_of
from mlp_select.surrogate.prior import Prior, checked_prior
from mlp_select.tuning.policy import Batch, Cell, Policy, choose_batch
from mlp_select.tuning.timings_file import Searches, TimingsFolder

log = logging.getLogger(__name__)

_SKIPPED_FACTOR = 4  # A kernel that was skipped as slow counts as this many times the best time.

Values = Sequence[object] | Mapping[str, object] | np.ndarray  # One problem, as a caller gives it.


def as_seconds(seconds: object) -> float:
    """Return a time as a float, which is infinite if the kernel cannot run."""
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InputError(
            "a time must be a number of seconds above 0, or None if the kernel cannot run, "
            f"found {quote(seconds)}"
        )
    return float(seconds)


def check_count(name: str, count: object) -> None:
    """Refuse an argument that is not a whole number from 1 up."""
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"{option(name)} must be a whole number from 1 up, found {quote(count)}")


def check_limits(max_timings: object, tolerance: object) -> None:
    """Refuse a `Tuner`'s limits for one problem, if they are not allowed."""
    if max_timings is not None:
        check_count("max_timings", max_timings)
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < 1
    ):
        raise InputError(
            f"{option('tolerance')} must be a share from 0 to below 1, such as 0.01; "
            f"found {quote(tolerance)}"
        )


def _padded(dimension: Dimension) -> Dimension:
    """Return a dimension with as many categories as the next power of two, and at least four."""
    if not dimension.categories:
        return dimension
    count = min(max(2 ** math.ceil(math.log2(len(dimension.categories))), 4), limits.CATEGORIES)
    return Dimension(dimension.name, tuple(f"#{i}" for i in range(count)))


class GrowingSpace:
    """A space that gains categories as problems bring them. Earlier codes stay valid."""

    def __init__(self, dims: Sequence[str] | Space | None, prior: Space | None) -> None:
        if isinstance(dims, str) or not (dims is None or isinstance(dims, Space | Sequence)):
            raise InputError(f"{option('dims')} must be a list of names, found {quote(dims)}")
        self._is_typed = dims is None or isinstance(dims, Space) or prior is not None
        if dims is None or isinstance(dims, Space):
            space = dims or prior or GEMM
        elif prior and prior.is_gemm and tuple(str(x).lower() for x in dims) == GEMM.names:
            space = GEMM
        else:
            space = Space(tuple(map(Dimension, dims)))
            if prior is not None:
                known = {x.name.casefold(): x.categories for x in prior.dimensions}
                space = Space(tuple(Dimension(x, known.get(x.casefold(), ())) for x in dims))
        self.with_room = space  # It has spare categories, and so changes seldom.
        with within("the prior"):
            self._become(space | prior if prior else space)

    def _become(self, space: Space) -> None:
        self.current = space
        if (padded := type(space)(tuple(map(_padded, space.dimensions)))) != self.with_room:
            self.with_room = padded

    def settle(self, records: Sequence[Record]) -> None:
        """Let stored timings say which dimensions are whole numbers, if nothing else has."""
        if records and not self._is_typed:
            self._become(space_of(self.current.names, records))
            self._is_typed = True

    def row(self, problem: Values) -> tuple[int, ...]:
        """Encode one problem, and add any category that is new."""
        given = problem.tolist() if isinstance(problem, np.ndarray) else problem
        if self.current.is_gemm:
            return self.current.row(given)
        values = values_of(given, self.current.names, {})
        if self._is_typed and self.current.has(values):
            return self.current.row(values)
        if self._is_typed:
            pairs = zip(self.current.dimensions, values, strict=True)
            found = (Dimension(x.name, (str(y),) if x.categories else ()) for x, y in pairs)
            space = self.current | Space(tuple(found))
        else:
            space = Space(tuple(map(Dimension.typed, self.current.names, ([x] for x in values))))
        row = space.row(values)
        self._become(space)
        self._is_typed = True
        return row


class Tuner:
    """Learn which kernel is fastest while a program runs, and ask for few timings.

    What it is told about one problem informs all others. So it asks for fewer timings as it
    learns, and for none where it is sure. It does not import JAX.

    Args:
        kernels: A dict with a list of values for each setting, of which every combination is a
            config; a list of configs, each a dict; or a list of names or `Kernel`s. Settings, also
            those that a name spells out as "BLOCK_M=64,num_warps=4" does, let a timing speak for
            similar kernels.
        dims: The names of a problem's dimensions, or a `Space`. By default they are those of
            `prior`, or else (M, N, batch, K). The first problem settles which dimensions are whole
            numbers. The others are categories, which may take new values at any time.
        constraints: Expressions over the dimensions and the settings, such as "n % block == 0". A
            kernel is neither asked for nor picked for a problem at which one is false.
        max_timings: The most kernels to try on one problem, those that fail included. By default
            the search ends at 300, unless none has run.
        tolerance: The share of the best speed that it may expect to leave. With 0 it spends all of
            `max_timings`, or else times every kernel. By default it is 0.01, and rises if many
            problems each need many timings.
        prior: The timings or winners of another GPU or build. They are believed as far as the
            timings here bear them out, and never count as measured.
        timings: A folder to which each timing is written at once. Earlier runs and other
            processes share theirs through it, and `read_benchmarks` reads it.
        device: The GPU. It is recorded in `timings`, and its `cu_count` helps to predict speed.
        seed: The seed of the few random choices.

    Raises:
        InputError: An argument is not allowed, or `timings` or `prior` has other dimensions.

    >>> tuner = Tuner({"block": [16, 32, 64]}, dims=["n"], constraints=["n % block == 0"])
    >>> while names := tuner.ask({"n": 96}):
    ...     for name in names:
    ...         tuner.tell({"n": 96}, name, 1e-3 / tuner.config(name)["block"])
    >>> tuner.best({"n": 96}), tuner.settings({"n": 96})
    ('block=32', {'block': 32})
    """

    def __init__(
        self,
        kernels: Kernels,
        *,
        dims: Sequence[str] | Space | None = None,
        constraints: Constraints = (),
        max_timings: int | None = None,
        tolerance: float | None = None,
        prior: Benchmarks | None = None,
        timings: PathLike | None = None,
        device: Device | None = None,
        seed: int = 0,
    ) -> None:
        check_limits(max_timings, tolerance)
        self.kernels, self.constraints = as_kernels(kernels), as_constraints(constraints)
        self._device, self._seed = device or Device(), seed
        prior = None if prior is None else checked_prior(prior)
        self._given_prior = prior
        self._space = GrowingSpace(dims, prior.space if prior else None)
        space = self._space.current
        self._possible = possible(self.constraints, space, self.kernels)
        lined_up = None if prior is None else Prior(prior, self.kernels, space)
        self._prior = lined_up if lined_up and len(lined_up.table.sizes) else None
        self._times: dict[Row, dict[int, list[float]]] = {}  # By problem and column.
        self._built: tuple[Space, OnlineModel] | None = None
        self._settled: dict[Row, dict[bytes, str | None]] = {}  # Picks, by the allowed kernels.
        self._last_valid: tuple[Row, np.ndarray] | None = None
        self._folder = self._searches = None
        if timings is not None:
            self._folder = TimingsFolder(Path(timings), space, device, self.constraints)
            self._searches = Searches(self._folder.path, self.kernels.names(), self.constraints)
            if prior is not None:
                with suppress(OSError):  # A folder that may only be read still serves.
                    store_prior(self._folder.path / TIMINGS, Problem(), prior)
        self._read_folder()
        self._policy = Policy(int(self._possible.sum()), self._times, max_timings, tolerance)

    @property
    def has_prior(self) -> bool:
        """Whether a prior guides the search. One with none of these kernels does not."""
        return self._prior is not None

    def ask(
        self,
        problem: Values,
        among: Iterable[str] | None = None,
        *,
        count: int = 1,
        without: Iterable[str] = (),
    ) -> list[str]:
        """Return the kernels to time next. The list is empty once the tuner has seen enough.

        Args:
            problem: A value for each dimension, in order or by name.
            among: The names of the kernels that may be used here. By default all may.
            count: The most names to return. They are worth timing together, so they can be
                compiled in parallel.
            without: The names of kernels to pass over, though they have no failure on record.

        Returns:
            Names of kernels that meet the constraints, and have not been timed on this problem.

        Raises:
            InputError: The problem, a name or the count is not allowed, or a constraint has no
                value here, as when it divides by zero.
        """
        check_count("count", count)
        size = self._space.row(problem)
        listed = self._listed(size, among, without)
        allowed = listed & self._valid(size)
        self._read_folder()
        if digest_of(allowed) in self._settled.get(size, ()):
            return []
        due, is_open = self._left_by_earlier_runs(size, allowed)
        belief = self._belief(size, due if due.any() else allowed)
        tried = len(self._times.get(size, ()))
        columns = self._policy.next_timings(
            size, belief, tried, count, is_open=is_open, is_due=bool(due.any())
        )
        if not columns:
            self._settled.setdefault(size, {})[digest_of(allowed)] = self._best(size, allowed)
        if self._searches and columns:
            self._searches.begin(self._by_name(size))
        elif self._searches:
            self._searches.end(self._by_name(size), listed)
        return [self.kernels[column].name for column in columns]

    def tell(
        self, problem: Values, kernel: str, seconds: float | None, *, wrong: bool = False
    ) -> None:
        """Record a timing. It need not have been asked for, and repeats count by their median.

        Args:
            problem: A value for each dimension, in order or by name.
            kernel: The kernel's name.
            seconds: The time of one call, or None if the kernel cannot run the problem.
            wrong: Whether its result was wrong. It then counts as unable to run this problem, and
                a selector that is trained on the folder of `timings` never picks it.

        Raises:
            InputError: The problem, the name or the time is not allowed.
        """
        column, time = self._column(kernel), math.inf if wrong else as_seconds(seconds)
        size = self._space.row(problem)
        if self._folder is not None:
            values = self._space.current.decode(size)
            status: Status = "wrong" if wrong else "ok" if time < math.inf else "cannot_run"
            self._folder.append(values, self.kernels[column], status, time)
        self._times.setdefault(size, {}).setdefault(column, []).append(time)
        self._learn(size)
        self._settled.pop(size, None)
        self._policy.count_timing(size)

    def best(
        self, problem: Values, among: Iterable[str] | None = None, *, without: Iterable[str] = ()
    ) -> str | None:
        """Return the fastest kernel that ran the problem, or else the one expected to be fastest.

        Args:
            problem: A value for each dimension, in order or by name.
            among: The names of the kernels that may be used here. By default all may.
            without: The names of kernels to pass over.

        Returns:
            A kernel's name, or None if it is known that none can run the problem.

        Raises:
            InputError: The problem or a name is not allowed.
        """
        size = self._space.row(problem)
        allowed = self._listed(size, among, without) & self._valid(size)
        self._read_folder()
        if (digest := digest_of(allowed)) in (picks := self._settled.get(size, {})):
            return picks[digest]
        return self._best(size, allowed)

    def settings(self, problem: Values, among: Iterable[str] | None = None) -> dict[str, Any]:
        """Return the settings of the kernel that `best` names, with the types that they were given.

        Raises:
            InputError: As for `best`, and also if it is known that no kernel can run the problem.
        """
        if (name := self.best(problem, among)) is None:
            label = self._space.current.label(self._space.row(problem))
            raise InputError(f"no kernel can run {label}: each has failed or breaks a constraint")
        return self.config(name)

    def config(self, name: str) -> dict[str, Any]:
        """Return the settings of the kernel with this name, such as one that `ask` has given.

        Raises:
            InputError: No kernel has the name.
        """
        return self.kernels.config(self._column(name))

    def benchmarks(self) -> Benchmarks:
        """Return the timings so far as a table for `fit`. No time in it comes from the prior."""
        self._read_folder()
        timings = [timing for size in self._times for timing in self._timings(size)]
        space, problem = self._space.current, Problem(device=self._device)
        sizes = np.array([*self._times], np.int64).reshape(-1, len(space.names))
        tried = [self.kernels[i] for i in sorted({x for own in self._times.values() for x in own})]
        table = table_of(timings, sizes, np.ones(len(sizes)), tried, problem, space)
        constraints = applicable(self.constraints, space, tried)
        prior = self._given_prior
        if prior is None and self._folder is not None:
            prior = stored_prior(self._folder.path / TIMINGS, problem, space)
        return replace(benchmarks_of(table), constraints=constraints, prior=prior)

    @one_blas_thread()
    def ask_batch(self, table: Benchmarks, batch: Batch, rng: np.random.Generator) -> list[Cell]:
        """Learn a table of all candidate problems, and return its cells to time next.

        This is how `tune` and `suggest` ask. The table has the tuner's space and some or all of its
        kernels, and its `calls` say how much each problem matters. Its times replace earlier ones.
        """
        columns = self.kernels.find(table.solutions)
        in_table = np.zeros(len(self.kernels), np.int64)
        in_table[columns] = np.arange(len(columns))
        sizes = list(map(tuple, table.sizes.tolist()))
        self._learn_table(table, sizes, columns)

        def belief_at(row: int, usable: np.ndarray) -> Belief:
            belief = self._belief(sizes[row], self._mask(columns[usable]))
            return belief._replace(columns=in_table[belief.columns])

        wanted = batch.wanted & table.allowed & np.isnan(table.speed)
        return choose_batch(table, batch._replace(wanted=wanted), belief_at, rng)

    def _learn_table(self, table: Benchmarks, sizes: Sequence[Row], columns: np.ndarray) -> None:
        """Take in a table's times, and drop a prior that its winners refute."""
        timed = table.best > 0
        winners = columns[table.winners[timed]]
        if self._prior is not None and not self._prior.is_borne_out(table.sizes[timed], winners):
            self._prior = self._built = None
        rows, own = np.nonzero(~np.isnan(table.speed))
        speed = table.speed[rows, own].astype(float)
        speed = np.where(speed == SKIPPED, table.best[rows] / _SKIPPED_FACTOR, speed)
        seconds = np.full(len(rows), np.inf)
        np.divide(table.space.work(table.sizes[rows]), speed, out=seconds, where=speed > 0)
        history = self._model.history
        cells = zip(rows.tolist(), columns[own].tolist(), seconds.tolist(), strict=True)
        for row, column, time in cells:
            times = self._times.setdefault(sizes[row], {})
            if times.get(column) != [time]:
                times[column] = [time]
                history.add(history.row(sizes[row]), column, time)

    def _belief(self, size: Row, allowed: np.ndarray) -> Belief:
        """Return what the model believes of an encoded problem, for the mask `allowed`."""
        return self._model.belief(self._model.history.row(size), allowed)

    @property
    def _model(self) -> OnlineModel:
        """The model, which is built anew if the categories have outgrown it."""
        space = self._space.with_room
        if self._built is None or self._built[0] is not space:
            cu_count = self._device.cu_count
            model = OnlineModel(
                self.kernels, space, cu_count=cu_count, prior=self._prior, seed=self._seed
            )
            self._built = space, model
            for size in self._times:
                self._learn(size)
        return self._built[1]

    def _by_name(self, size: Row) -> dict[str, Value]:
        space = self._space.current
        return dict(zip(space.names, space.decode(size), strict=True))

    def _left_by_earlier_runs(self, size: Row, allowed: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return a mask of the kernels that earlier runs lacked and of which one must be timed now.

        Also return whether their search of the problem is still open, as `Policy` means it.
        """
        if not self._searches:
            return self._mask([]), False
        problem, times = self._by_name(size), self._times.get(size, {})

        def valid_under(constraints: Sequence[str]) -> np.ndarray:
            space, sizes = self._space.current, np.array([size])
            return valid_table(constraints, space, self.kernels, sizes, invented=True)[0]

        added = np.flatnonzero(allowed & ~self._searches.weighed(problem, valid_under))
        failed = [column for column, own in times.items() if math.inf in own]
        is_open = not np.isin(added, failed).all() or self._searches.is_unfinished(problem)
        if len(added):
            ever_tried = self._model.history.everything()[1]
            added = self._policy.due(added, np.array([*times], np.int64), ever_tried)
        return self._mask(added), is_open

    def _column(self, name: str) -> int:
        name = name.name if isinstance(name, Kernel) else name
        if not isinstance(name, str) or (column := self.kernels.position(name)) < 0:
            raise InputError(f"{quote(name)} is not the name of one of the tuner's kernels")
        return column

    def _mask(self, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        mask = np.zeros(len(self.kernels), bool)
        mask[np.asarray(columns, np.int64)] = True
        return mask

    def _listed(self, size: Row, among: Iterable[str] | None, without: Iterable[str]) -> np.ndarray:
        """Return a mask of the possible kernels `among` whose own rules accept the problem."""
        if isinstance(among, str):
            raise InputError(f"{option('among')} must be a list of names, found {quote(among)}")
        listed = self._possible & ~self._mask(list(map(self._column, without)))
        if among is not None:
            listed = listed & self._mask(list(map(self._column, among)))
        if self._space.current.is_gemm and (rules := self.kernels.rules) is not None:
            listed = listed & can_run(rules, tuple(as_int32(np.array([size])).T))
        return listed

    def _valid(self, size: Row) -> np.ndarray:
        """Return a mask of the kernels that meet the constraints at a problem."""
        if self._last_valid is None or self._last_valid[0] != size:
            space, sizes = self._space.current, np.array([size])
            self._last_valid = size, valid_table(self.constraints, space, self.kernels, sizes)[0]
        return self._last_valid[1]

    def _timings(self, size: Row) -> list[Timing]:
        return [
            Timing(size, self.kernels[column], "search", "ok", time)
            if time < math.inf
            else Timing(size, self.kernels[column], "search", "cannot_run")
            for column, times in self._times[size].items()
            for time in times
        ]

    def _learn(self, size: Row) -> None:
        """Give the model one time for each kernel that was timed on a problem.

        A kernel that has failed there, or has only impossible times, is not relied on again.
        """
        history = self._model.history
        rejected = iter(impossible(self._timings(size), self._space.current).tolist())
        for column, times in self._times[size].items():
            sound = [time for time in times if not next(rejected)]
            seconds = median(sound) if sound and math.inf not in sound else math.inf
            history.add(history.row(size), column, seconds)

    def _read_folder(self) -> None:
        """Take in what other processes have timed. Their timings of other kernels are ignored."""
        if self._folder is None or not (records := self._folder.read_new()):
            return
        named = list({record.kernel for record in records if record.kernel})
        column_of = dict(zip(named, self.kernels.find(named).tolist(), strict=True))
        changed = []
        self._space.settle(records)
        for record in records:
            if not record.kernel or (column := column_of[record.kernel]) < 0:
                continue
            try:
                changed.append(size := self._space.row(record.values))
            except InputError as error:
                log.warning("%s: a timing is passed over: %s", self._folder.path, error)
                continue
            times = self._times.setdefault(size, {}).setdefault(column, [])
            times.append(record.seconds or math.inf)
        for size in dict.fromkeys(changed):
            self._learn(size)
            self._settled.pop(size, None)

    def _best(self, size: Row, allowed: np.ndarray) -> str | None:
        history = self._model.history
        columns, seconds = history.at(history.row(size))
        if (ran := np.isfinite(seconds) & allowed[columns]).any():
            return self.kernels[columns[ran][seconds[ran].argmin()]].name
        belief = self._belief(size, allowed)
        return None if belief.tried.all() else self.kernels[belief.columns[belief.pick]].name
