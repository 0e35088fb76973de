"""Read hipBLASLt's call logs and profiles, and benchmark commands that people write.

No line is ever run. Profiles look like YAML, but real ones are not valid, so patterns read them.

hipBLASLt logs `[Trace]` lines with mask 2, or from log level 2 up. They describe each matrix, but
name neither the scale modes nor the solution that ran.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from mlp_select.errors import InputError, quote, within
from mlp_select.files.text import key, read_lines, split, whole, without_colours
from mlp_select.problems.elements import element_type
from mlp_select.rocm.call import COUNT_KEYS, WORKSPACE, Call, call_problem, call_size

_ADVICE = "log the calls with HIPBLASLT_LOG_MASK=32 HIPBLASLT_LOG_FILE=calls.%i.log"
_CALL = re.compile(r"\[(Trace|Api)\] ?\[rocblaslt_matmul\]", re.IGNORECASE)
_DESCRIPTION = re.compile(r"\b([ABCD]|compute)desc=\[([^\]]*)\]", re.IGNORECASE)
_POINTER = re.compile(r" \w+Pointer=\w+")
_WORKSPACE = re.compile(r"workSpaceSizeInBytes=(\d{1,18})(?!\d)", re.IGNORECASE)
_TYPES = {"R_16F": "f16_r", "R_16BF": "bf16_r", "R_32F": "f32_r", "R_64F": "f64_r"}
_TYPES |= {"R_8I": "i8_r", "R_32I": "i32_r", "C_32F": "f32_c", "C_64F": "f64_c"}
_COMPUTE_TYPES = {"16F": "f16_r", "32F": "f32_r", "32XF": "xf32_r", "64F": "f64_r", "32I": "i32_r"}
_COMPUTE_TYPES |= {"32F_16F": "f32_f16_r", "32F_16BF": "f32_bf16_r"}
# The arguments that each part of a name such as EPILOGUE_GELU_AUX_BIAS stands for.
_EPILOGUE_PARTS: dict[str, dict[str, str]] = {
    **{part: {} for part in ("ROCBLASLT", "EPILOGUE", "DEFAULT", "EXT")},
    **{part: {"activation_type": part.lower()} for part in ("RELU", "GELU", "SWISH", "CLAMP")},
    "BIAS": {"bias_vector": "true"},
    "AUX": {"use_e": "true"},
}


def is_call(line: str) -> bool:
    """Return whether hipBLASLt logged this line for a call of its matmul."""
    return "][" in line and bool(_CALL.search(line))


def stated_workspace(line: str) -> str | None:
    """Return the bytes of workspace that the line of a call states."""
    found = _WORKSPACE.search(line) if is_call(line) else None
    return found[1] if found else None


def _epilogue(name: str) -> dict[str, str]:
    return {x: y for part in name.split("_") for x, y in _EPILOGUE_PARTS[part].items()}


def _traced_arguments(described: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Translate the descriptions of A, B, C, D and the computation. A gap raises `KeyError`."""
    compute, a, d = described["compute"], described["a"], described["d"]
    call = {f"trans{x}": compute[f"trans{x}"].removeprefix("OP_") for x in "ab"}
    call |= {"m": d["rows"], "n": d["cols"], "k": a["cols" if call["transa"] == "N" else "rows"]}
    call["batch_count"] = d.get("batch_count", "1")
    for operand in "abcd":
        matrix = described[operand]
        call |= {f"{operand}_type": _TYPES[matrix["type"]], f"ld{operand}": matrix["ld"]}
        if "batch_stride" in matrix:
            call[f"stride_{operand}"] = matrix["batch_stride"]
    call["compute_type"] = _COMPUTE_TYPES[compute["computetype"].removeprefix("COMPUTE_")]
    call |= _epilogue(compute["epilogue"])
    if "bias_vector" in call:
        usual = call["d_type"] if element_type(call["d_type"]).bytes > 1 else "f32_r"
        call["bias_type"] = _TYPES.get(compute.get("biastype", ""), usual)
    return call


@lru_cache(maxsize=4096)
def _call(descriptions: tuple[tuple[str, str], ...], scalars: tuple[tuple[str, str], ...]) -> Call:
    described = {
        name.lower(): {x.lower(): y.upper() for x, y in re.findall(r"(\w+)=(\S+)", text)}
        for name, text in descriptions
    }
    try:
        arguments = _traced_arguments(described) | dict(scalars)
    except KeyError as error:  # 8-bit floats end here too, since their scale modes are not logged.
        raise InputError(
            f"a [Trace] line does not tell enough about {quote(error.args[0])}; {_ADVICE}"
        ) from None
    return Call(call_problem(arguments), call_size(arguments), arguments=arguments)


def traced_calls(lines: Iterable[tuple[int, str]]) -> Iterator[Call]:
    """Yield a call for each `[Trace]` line. `[Api]` lines repeat those, with no sizes."""
    has_calls = False
    for number, line in lines:
        if (found := _CALL.search(line)) and found[1].lower() == "trace":
            descriptions = _DESCRIPTION.findall(_POINTER.sub("", line))
            scalars = re.findall(r" (alpha|beta)=(-?[\d.]+)(?!\S)", line)
            if workspace := stated_workspace(line):
                scalars.append((WORKSPACE, workspace))
            with within(f"line {number}"):
                yield _call(tuple(descriptions), tuple(scalars))._replace(line=number)
            has_calls = True
    if not has_calls:
        raise InputError(f"this hipBLASLt log has no sizes; {_ADVICE}")


_MOST_REMEMBERED = 100_000  # Distinct lines whose calls are kept, to save parsing them again.
_PROGRAM = "hipblaslt-bench"
_SIZE_FLAG = re.compile(r"(?<!\S)(?:-[mnk]|--(?:size)?[mnk])[\s=]")
_ENTRY = re.compile(r"\{[^{}]*?function['\"]?: *['\"]?matmul[^{}]*\}?")
_FLAG = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:[\s=]+(?!--?[A-Za-z])(\S+))?")
_PAIR = re.compile(r"(?<!\w)(\w+)['\"]?:[ :]*([^,}\s]*)")  # One release doubles some colons.
_END_OF_COMMAND = re.compile(r"[;|&]|\s\d?>|\s#|,")
_LEADING_COUNT = re.compile(rf'\s*(\d{{1,9}})(?: +|[,;])"?(?:[\w./-]*{_PROGRAM}|- *\{{)')
_UNIQ_COUNT = re.compile(r"(?=[ \d]{7} ) +(\d+) ")  # `uniq -c` pads its count to seven characters.
_TRAILING_COUNT = re.compile(r"[,;] *(\d+)[\s,;]*$")
_ALIASES = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision", "batch": "batch_count"}
_ALIASES |= {"transposea": "transa", "transposeb": "transb", "user_allocated_workspace": WORKSPACE}


def _commands(line: str) -> list[str]:
    """Return the flags of each command on a line. Threads that log at once share a line."""
    before, *commands = line.split(_PROGRAM)
    if before.lstrip().startswith("#"):
        return []
    flags = (_END_OF_COMMAND.split(command, maxsplit=1)[0] for command in commands)
    return [text for text in flags if _SIZE_FLAG.search(text)]


def _argument_lists(line: str) -> list[list[tuple[str, str]]]:
    if _PROGRAM in line:
        return [_FLAG.findall(command) for command in _commands(line)]
    if "matmul" not in line or line.lstrip().startswith("#"):
        return []
    return [_PAIR.findall(entry) for entry in _ENTRY.findall(line)]


def joined_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. Lines that a backslash continues are joined."""
    parts: list[str] = []
    for number, line in enumerate(map(without_colours, read_lines(path)), start=1):
        parts.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            yield number - len(parts) + 1, " ".join(parts)
            parts = []
    if parts:
        yield number - len(parts) + 1, " ".join(parts)


def has_call(line: str) -> bool:
    """Return whether a line records a call, in any of hipBLASLt's logs."""
    return bool(_argument_lists(line)) or is_call(line)


def _arguments(pairs: list[tuple[str, str]]) -> dict[str, str]:
    call = {}
    for name, value in pairs:
        call[_ALIASES.get(name.lower(), name.lower())] = value.strip("'\"") or "true"
    if precision := call.pop("precision", ""):
        return {f"{operand}_type": precision for operand in "abcd"} | call
    return call


def _count_column(line: str) -> tuple[str, int] | None:
    """Return the separator and the column of counts, if this heads a table of commands."""
    for separator in ",;\t":
        keys = [key(cell) for cell in line[:1000].split(separator)]
        if len(keys) > 1 and (found := [i for i, x in enumerate(keys) if x in COUNT_KEYS]):
            return separator, found[0]
    return None


def _count(line: str, column: tuple[str, int] | None) -> int:
    """Return how often the line's calls were made: 1, unless a count stands beside them."""
    if column is not None and _PROGRAM in line:
        cells = next(split(iter([line]), column[0])).cells
        if column[1] >= len(cells):
            raise InputError("the row has no call count")
        with within("the call count"):
            return whole(re.sub(r"(?<=\d)[, ](?=\d{3}\b)", "", cells[column[1]].strip()))
    found = _LEADING_COUNT.match(line) or _UNIQ_COUNT.match(line) or _TRAILING_COUNT.search(line)
    return whole(found[1]) if found else 1


def logged_calls(path: Path) -> Iterator[Call]:
    """Yield the calls of a log.

    A log with several masks on has each call in several forms. Its `[Trace]` lines tell the
    least, so they are read only if it has nothing else. But only they state the workspace, so the
    least that they state counts for the calls in the other forms.
    """
    traced = filter(None, map(stated_workspace, read_lines(path)))
    workspace = min(traced, key=int, default=None)
    stated = [] if workspace is None else [(WORKSPACE, workspace)]
    column = None
    parsed: dict[str, list[Call]] = {}
    for number, line in joined_lines(path):
        if line not in parsed:
            if not (lists := _argument_lists(line)):
                column = column or (None if parsed else _count_column(line))
                continue
            if len(parsed) > _MOST_REMEMBERED:
                parsed.clear()
            with within(f"line {number}"):
                count, parsed[line] = _count(line, column), []
                for call in (_arguments([*stated, *pairs]) for pairs in lists):
                    calls = count * whole(call.pop("call_count", "1"))
                    parsed[line].append(
                        Call(call_problem(call), call_size(call), calls, call, number)
                    )
        yield from parsed[line]
    if not parsed:
        yield from traced_calls(joined_lines(path))
