"""A simulated hipblaslt-bench, over any library folder. No kernel runs: times come from a formula.

It is written from upstream's source and the specs, and shares no code with the product. It keeps
the real program's traps, and a `Machine` says what else goes wrong. `program` writes it as an
executable, and `in_this_process` spares a test the processes, and can put it on a fake clock.
"""

import itertools
import json
import math
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from simulated_library import Library, OutOfBounds, Query, holds, tiles, usable, workspace_wanted

REQUIRED = {"function", "transA", "transB", "a_type", "b_type", "c_type", "d_type", "compute_type"}
DEFAULTS = {"M": 128, "N": 128, "K": 128, "batch_count": 1, "alpha": 1.0, "beta": 0.0}
DEFAULTS |= {"algo_method": 0, "requested_solution_num": 1, "solution_index": -1}
DEFAULTS |= {"user_allocated_workspace": 128 << 20, "scaleA": 0, "scaleB": 0}
DEFAULTS |= {"activation_type": "none", "bias_vector": False, "print_kernel_info": False}
DEFAULTS |= {"norm_check": 0, "allclose_check": 0, "norm_check_assert": True}
DEFAULTS |= {"iters": 10, "cold_iters": 2, "rotating": 0, "initialization": "rand_int"}
LAYOUT = ("lda", "stride_a", "ldb", "stride_b", "ldc", "stride_c", "ldd", "stride_d")
OTHER_KEYS = {"scale_type", "bias_type", "aux_type", "bias_source", "flush", "use_gpu_timer"}
OTHER_KEYS |= {"scaleC", "scaleD", "scaleAlpha_vector", "amaxD", "gradient", "use_e", *LAYOUT}
OTHER_KEYS |= {"activation_arg1", "activation_arg2", "swizzle_a", "swizzle_b"}
OTHER_KEYS |= {"compute_input_typeA", "compute_input_typeB"}
GENERATOR = "hipblaslt_gentest.py"
NO_SOLUTION = "error: NO solution found! at testing_matmul.hpp:2534"


@dataclass
class Machine:
    """The GPUs and the build. Lists of numbers hold solution indices.

    Counts, such as `quiet_after`, are of the timings that this GPU has given so far.
    """

    revision: str = "1a2b3c4d"
    model: str = "MI300X"
    name: str = "AMD Instinct {model}"
    architecture: str = "gfx942"
    cu_count: int = 304
    gpus: list = field(default_factory=lambda: [{}])  # For each GPU, the fields that differ.
    seed: int = 0  # It settles each solution's quality, and the pairs that are refused.

    noise: float = 0.002
    slow: float = 1.0  # A factor on every time.
    drift: Callable | None = None  # From the count and the clock to a factor on the time.
    true_time: Callable | None = None  # From an index and a size to seconds, if not the formula's.
    flattered: list = field(default_factory=list)  # They seem faster among other solutions.
    slow_in_use: list = field(default_factory=list)  # They are slow when a library picks them.
    lies: dict = field(default_factory=dict)  # The microseconds that a solution always prints.
    lies_at: dict = field(default_factory=dict)  # The microseconds to print at a count.

    hang: list = field(default_factory=list)
    crash: list = field(default_factory=list)
    flaky: dict = field(default_factory=dict)  # The share of its runs in which a solution crashes.
    wrong: list = field(default_factory=list)
    refuse_below: dict = field(default_factory=dict)  # The least M that a solution supports.
    refuse: list = field(default_factory=list)  # They are unsupported, whatever their predicates.
    refused_share: float = 0  # So is this share of all pairs.
    quiet_after: float = math.inf  # From this count on it finds no solution, and exits with 0.
    crash_after: float = math.inf
    stop_after: int = -1  # After this many lines the user presses Ctrl-C; only in this process.

    ignores_workspace: bool = False  # By index, newer builds do; older ones drop the solution.
    strict_stream_k: bool = False  # Around ROCm 7.0, Stream-K fails without its workspace.
    checks_results: bool = True  # Whether it prints the error of a result when asked to.
    ignores_any_stride: bool = False
    fixed_library: str | None = None  # A wrapper script names this, whatever the variable says.
    system_yaml: bool = True  # Whether the system's Python has PyYAML.

    start_seconds: float = 1.0  # The clock's time to start a process,
    timing_seconds: float = 0.05  # and for one timing. A real process waits only if it `sleeps`.
    sleeps: bool = False

    log: list = field(default_factory=list)  # A dict for each timing: the run, and what came of it.
    crashes: list = field(default_factory=list)  # The solution that was running at each crash.
    counts: dict = field(default_factory=dict)  # By GPU.
    clocks: dict = field(default_factory=dict)

    def query(self, size, **call):
        build = {"architecture": self.architecture, "strict_stream_k": self.strict_stream_k}
        return Query(tuple(size), cu_count=self.cu_count, **build | call)

    def seconds(self, solution, query):
        """Return the true time. Tiles run in waves, unless Stream-K has the workspace it wants."""
        if self.true_time is not None:
            return self.true_time(solution["index"], query.size)
        mapping = solution["sizeMapping"]
        (a, b, _), depth = mapping["macroTile"], mapping["depthU"]
        split = max(mapping["globalSplitU"], 1)
        waves = tiles(solution, query.size) * split / self.cu_count
        if not mapping.get("streamK") or workspace_wanted(solution, query) > query.workspace:
            waves = math.ceil(waves)
        per_tile = math.ceil(query.size[3] / split / depth) * depth * (a * b + 30 * (a + b)) / 1e12
        quality = 1 + random.Random(solution["index"] + 100_003 * self.seed).random() / 10
        return (waves * per_tile + 2e-6 * (1 + (split > 1))) * quality

    def refuses(self, index, size):
        drawn = self.refused_share and random.Random(f"{self.seed} {index} {size}").random()
        is_small = size[0] < self.refuse_below.get(index, 0)
        return index in self.refuse or is_small or drawn < self.refused_share

    def _library(self, folder):
        """A test may name the library by its folder, or by any folder above it."""
        top = next(Path(folder).rglob(f"TensileLibrary_lazy_{self.architecture}.dat*"))
        return Library(top.parent, self.architecture)

    def pick(self, folder, size, **call):
        """Return the index that the library in `folder` picks. `call` has fields of `Query`."""
        solution = self._library(folder).pick(self.query(size, **call))
        return solution and solution["index"]

    def all_solutions(self, folder, size):
        return self._library(folder).all_solutions(self.query(size))

    def true_seconds(self, folder, size, index=None, **call):
        """Return what a program would get from a solution, or else from the library's pick.

        It has no noise, drift or lie, and is None if the call fails.
        """
        library, query = self._library(folder), self.query(size, **call)
        solution = library.pick(query) if index is None else library.solution(index, query)
        if not solution or not usable(solution, query):
            return None
        index = solution["index"]
        if index in (*self.hang, *self.crash, *self.wrong) or self.refuses(index, query.size):
            return None
        return self.seconds(solution, query) * (20 if index in self.slow_in_use else 1)


class Ends(Exception):
    """The process ends with an exit code and a message. The code None is for a hang."""


def expand(text):
    """Do the generator's work: a list as a value makes several runs, and equal runs are dropped."""
    runs = {}
    for entry in yaml.load(text, yaml.CSafeLoader):
        unknown = entry.keys() - REQUIRED - DEFAULTS.keys() - OTHER_KEYS
        if unknown or REQUIRED - entry.keys() or not entry["compute_type"].startswith("c_"):
            raise Ends(1, f"Undefined value in {entry}")
        lists = (x if isinstance(x, list) else [x] for x in entry.values())
        for values in itertools.product(*lists):
            run = DEFAULTS | dict(zip(entry, values, strict=True))
            runs[json.dumps(run, sort_keys=True)] = run
    return list(runs.values())


def _runs(arguments, machine):
    """Read the list. Other flags of a single run have no effect on it."""
    if "--data" in arguments:
        return json.loads(Path(arguments[arguments.index("--data") + 1]).read_text())
    path = arguments[arguments.index("--yaml") + 1]
    if not re.fullmatch(r"[\w/.+-]+", path, re.ASCII):  # It goes through a shell, unquoted.
        raise Ends(1, f"{GENERATOR}: error: can't open '{path.split()[0]}'")
    if not machine.system_yaml:
        trace = f'Traceback (most recent call last):\n  File "{GENERATOR}", line 36, in <module>'
        raise Ends(1, f"{trace}\n    import yaml\nModuleNotFoundError: No module named 'yaml'")
    return expand(Path(path).read_text())


def _with_layout(run, any_stride):
    """Leading dimensions that are too small are raised, and so are strides unless told not to."""
    m, n, k = run["M"], run["N"], run["K"]
    a, b = (m, k) if run["transA"] == "N" else (k, m), (k, n) if run["transB"] == "N" else (n, k)
    run = dict(run)
    for name, (rows, columns) in {"a": a, "b": b, "c": (m, n), "d": (m, n)}.items():
        run[f"ld{name}"] = max(run.get(f"ld{name}", 0), rows)
        packed = run[f"ld{name}"] * columns
        stride = run.get(f"stride_{name}", packed)
        run[f"stride_{name}"] = stride if any_stride else max(stride, packed)
    return run


def _candidates(run, query, library, machine, environment):
    """Return the solutions to time, each with the query under which it runs."""
    method, most = run["algo_method"], run["requested_solution_num"]
    if "HIPBLASLT_TUNING_FILE" in environment:
        method, most = 1, -1
    if method == 0:
        solution = library.pick(query)
        if solution and not usable(solution, query):
            raise Ends(1, "hipBLASLt error(Err=3): the workspace is too small")
        found = [solution] if solution else []
    else:
        one = [library.solution(run["solution_index"], query)] if method == 2 else None
        found = filter(None, one or library.solutions(query).values())
        found = [x for x in found if holds(x["problemPredicate"], query)]
        if machine.ignores_workspace:
            query = query._replace(workspace=math.inf)
        found = [x for x in found if workspace_wanted(x, query) <= query.workspace]
    found = [x for x in found if not machine.refuses(x["index"], query.size)]
    return found if most == -1 else found[:most], query


def _block(position, run, solution, microseconds, is_wrong):
    size = run["M"] * run["N"] * run["K"] * run["batch_count"]
    columns = {"transA": run["transA"], "transB": run["transB"], "grouped_gemm": 0}
    columns |= {"batch_count": run["batch_count"], "m": run["M"], "n": run["N"], "k": run["K"]}
    columns |= {"alpha": f"{run['alpha']:g}", "beta": f"{run['beta']:g}"}
    columns |= {x: run[x] for x in (*LAYOUT, "a_type", "b_type", "c_type", "d_type")}
    columns["compute_type"] = run["compute_type"].removeprefix("c_")
    columns |= {x: run[x] for x in ("scaleA", "scaleB", "activation_type")}
    columns |= {"bias_vector": int(run["bias_vector"]), "rotating_buffer": run["rotating"]}
    gflops = 2e-3 * size / microseconds if microseconds else math.inf
    columns |= {"hipblaslt-Gflops": f"{gflops:g}", "us": f"{microseconds:g}"}
    if run["norm_check"]:
        columns["norm_error"] = 0.7 if is_wrong else 1e-5
    if run["allclose_check"]:
        columns |= dict.fromkeys(("atol", "rtol"), "failed" if is_wrong else 1e-5)
    yield f"[{position}]:{','.join(columns)}"
    yield "    " + ",".join(map(str, columns.values()))
    if run["print_kernel_info"]:
        yield f"    --Solution index: {solution['index']}"
        yield f"    --Solution name:  {solution['name']}"
        yield f"    --kernel name:    {solution['name'].partition('_GSU')[0]}"


def chosen_gpu(arguments, environment, machine):
    """Return the number of the GPU, and how many the process can see."""
    visible = environment.get("HIP_VISIBLE_DEVICES") or environment.get("CUDA_VISIBLE_DEVICES")
    numbers = map(int, visible.split(",")) if visible else range(len(machine.gpus))
    numbers = [x for x in numbers if x < len(machine.gpus)]
    position = int(arguments[arguments.index("--device") + 1]) if "--device" in arguments else 0
    return (numbers[position] if position < len(numbers) else None), len(numbers)


def output(arguments, environment, machine, rng, errors, wait):
    """Yield the lines of standard output. `errors` takes those of standard error."""
    runs = _runs(arguments, machine)
    gpu, visible = chosen_gpu(arguments, environment, machine)
    if gpu is None:
        raise Ends(1, "Hip error: 'no ROCm-capable device is detected'(100)")
    machine = replace(machine, **machine.gpus[gpu])
    wait(gpu, machine.start_seconds)
    yield "hipBLASLt version: 100200"
    yield f"hipBLASLt git version: {machine.revision}"
    yield f"Query device success: there are {visible} devices. (Target device ID is 0)"
    name = machine.name.format(model=machine.model)
    yield f"Device ID 0 : {name} {machine.architecture}:sramecc+:xnack-"
    yield "with 206.1 GB memory, max. SCLK 2100 MHz, max. MCLK 1300 MHz, compute capability 9.4"
    folder = machine.fixed_library or environment["HIPBLASLT_TENSILE_LIBPATH"]
    try:
        library = Library(folder, machine.architecture)  # The variable is used as given.
    except OSError as error:
        raise Ends(1, f"rocblaslt error: Cannot read {error.filename}") from None
    is_mixed = len({x["solution_index"] for x in runs}) > 1
    for given in runs:
        run = _with_layout(given, "--any_stride" in arguments and not machine.ignores_any_stride)
        if not machine.checks_results:
            run |= {"norm_check": 0, "allclose_check": 0}
        if run["scaleA"] >= 3 and run["initialization"] not in ("hpl", "trig_float", "uniform_01"):
            yield f"Microscaling data cannot be initialized with {run['initialization']}"
            continue
        query = machine.query(
            (run["M"], run["N"], run["batch_count"], run["K"]),
            transposes=run["transA"] + run["transB"],
            types=tuple(run[f"{x}_type"] for x in "abcd"),
            bias=run["bias_vector"],
            activation=run["activation_type"],
            scale=run["scaleA"],
            workspace=run["user_allocated_workspace"],
            prediction_only=environment.get("TENSILE_PREDICTION_LIB", "0") != "0",
            selection_method=int(environment.get("TENSILE_SOLUTION_SELECTION_METHOD", 0)),
        )
        try:
            solutions, query = _candidates(run, query, library, machine, environment)
        except OutOfBounds:
            raise Ends(-11, "") from None
        if not solutions or machine.counts.get(gpu, 0) >= machine.quiet_after:
            errors(NO_SOLUTION)
            continue
        yield f"Is supported {len(solutions)} / Total solutions: {len(solutions)}"
        blocks = []
        for position, solution in enumerate(solutions):
            index, count = solution["index"], machine.counts.get(gpu, 0)
            if index in machine.hang:
                raise Ends(None, "")
            is_unlucky = index in machine.flaky and rng.random() < machine.flaky[index]
            if index in machine.crash or is_unlucky or count >= machine.crash_after:
                machine.crashes.append(index)
                raise Ends(-6, "Memory access fault by GPU node-2")
            is_wrong = index in machine.wrong
            if is_wrong and run["norm_check"] and run["norm_check_assert"]:
                raise Ends(1, "error: norm_check failed")
            clock = wait(gpu, machine.timing_seconds)
            factor = machine.slow * rng.lognormvariate(0, machine.noise)
            factor *= machine.drift(count, clock) if machine.drift else 1
            if index in machine.flattered and (is_mixed or len(solutions) > 1):
                factor /= 3
            if index in machine.slow_in_use and run["algo_method"] == 0:
                factor *= 20
            us = machine.seconds(solution, query) * factor * 1e6
            us = machine.lies_at.get(count, machine.lies.get(index, us))
            machine.counts[gpu] = count + 1
            facts = {"gpu": gpu, "size": query.size, "index": index, "us": us, "library": folder}
            machine.log.append(run | facts)
            blocks.append((us, list(_block(position, run, solution, us, is_wrong))))
            yield from blocks[-1][1]
        if len(blocks) > 1:
            yield "Winner: "
            yield from min(blocks)[1]


def _script(path, call):
    here = Path(__file__).parent
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.append({str(here)!r})\n"
        f"from math import inf\nfrom simulated_bench import *\n{call}\n"
    )
    path.chmod(0o755)


def program(path, *, generator=False, **machine):
    """Write an executable bench for a `Machine`. It appends its log to `path` + ".log"."""
    _script(path, f"main({Machine(**machine)})")
    if generator:
        _script(path.with_name(GENERATOR), "generate()")
        path.with_name("hipblaslt_template.yaml").write_text("Tests:\n")
    return path


def log_of(path):
    """Return what the executable at `path` has timed so far."""
    file = Path(f"{path}.log")
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def generate():
    """Be the generator: `--template FILE -o RECORDS LIST`."""
    assert Path(sys.argv[sys.argv.index("--template") + 1]).is_file()
    runs = expand(Path(sys.argv[-1]).read_text())
    Path(sys.argv[sys.argv.index("-o") + 1]).write_text(json.dumps(runs))


def main(machine):
    """Be the bench. As a C program does, it holds its output back unless that is a terminal."""
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty(), write_through=False)
    log = Path(f"{sys.argv[0]}.log")
    earlier = log.read_bytes() if log.exists() else b""
    machine.counts = {x: earlier.count(b'"gpu": %d,' % x) for x in range(len(machine.gpus))}

    def wait(gpu, seconds):
        time.sleep(seconds * machine.sleeps)
        return time.monotonic()

    def errors(line):
        print(line, file=sys.stderr, flush=True)

    try:
        with log.open("a", buffering=1) as file:
            for line in output(sys.argv[1:], os.environ, machine, random.Random(), errors, wait):
                while machine.log:
                    file.write(json.dumps(machine.log.pop(0)) + "\n")
                print(line)
    except Ends as end:
        code, message = end.args
        errors(message)
        if code is None:
            time.sleep(600)
        os._exit(code if code > 0 else 128 - code)


def in_this_process(monkeypatch, *, fake_clock=False, **fields):
    """Run the bench without processes, which are slow to start. Return its `Machine`, to change.

    With `fake_clock`, `time.monotonic` moves only while the bench works. Each GPU has its own
    clock, and the product sees the latest of them.
    """
    machine, rngs = Machine(**fields), {}
    seen = ContextVar("seen", default=0.0)  # A thread gets the time that its starter last saw.

    def now():
        latest = max(list(machine.clocks.values()), default=0.0)
        if threading.current_thread() is threading.main_thread():
            seen.set(latest)
        return latest

    def wait(gpu, seconds):
        machine.clocks[gpu] = machine.clocks.get(gpu, 0) + seconds
        return machine.clocks[gpu]

    def run_program(arguments, watchdog, text, environment):
        if "--yaml" not in arguments and "--data" not in arguments:  # It is not the bench.
            done = subprocess.run(
                arguments, input=text, env=environment, text=True, capture_output=True, check=False
            )
            yield from done.stdout.splitlines()
            return done.returncode, done.stderr
        gpu, errors = chosen_gpu(arguments, environment, machine)[0], []
        rng = rngs.setdefault(gpu, random.Random(f"{machine.seed} {gpu}"))
        start = now() if threading.current_thread() is threading.main_thread() else seen.get()
        machine.clocks[gpu] = max(machine.clocks.get(gpu, 0), start)
        try:
            for line in output(arguments, environment, machine, rng, errors.append, wait):
                machine.stop_after -= 1
                if not machine.stop_after:
                    raise KeyboardInterrupt
                yield line
        except Ends as end:
            wait(gpu, watchdog.seconds if end.args[0] is None else 0)
            return end.args[0], "\n".join([*errors, end.args[1]])
        return 0, "\n".join(errors)

    monkeypatch.setattr("mlp_select.tuning.backends.process.run_program", run_program)
    if fake_clock:
        monkeypatch.setattr(time, "monotonic", now)
    return machine
