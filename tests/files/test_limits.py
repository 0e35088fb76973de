"""Past a limit, input is refused quickly and in little memory. No file runs code."""

import gzip
import sys

import msgpack
import pytest
from samples import wide_text

import mlp_select as ms
from mlp_select import limits

CAPPED = """
import resource, sys
import mlp_select as ms
read = getattr(ms, sys.argv[1])
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (600 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
try:
    read(sys.argv[2])
except ms.InputError as error:
    print(error)
"""
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 30))
LISTED_LAUGHS = (
    "- ProblemType: {}\n  " + LAUGHS.replace("\n", "\n  ") + "\n- A: 1\n  ProblemType: {}\n"
)


def sparse(size):
    def write(path):
        with path.open("wb") as stream:
            stream.truncate(size)

    return write


def text(make):
    return lambda path: path.write_text(make())


CASES = {
    "huge.csv": ("read_benchmarks", sparse(limits.TABLE_BYTES + 1), "bytes"),
    "one_line.csv": ("read_benchmarks", sparse(limits.TABLE_BYTES), "characters in one line"),
    "huge.yaml": ("load", sparse(limits.DOCUMENT_BYTES + 1), "bytes"),
    "config.yaml": ("load_config", sparse(limits.CONFIG_BYTES + 1), "bytes"),
    "bomb.csv.gz": (
        "read_benchmarks",
        lambda x: x.write_bytes(gzip.compress(bytes(1 << 24)) * 999),
        "decompressed",
    ),
    "deep.yaml": ("load", text(lambda: "[" * 1_000_000), "nesting"),
    "deeper_than_64.yaml": ("load", text(lambda: "[" * 65 + "]" * 65), "levels of nesting"),
    "deep_aliases.yaml": (
        "load",
        text(lambda: "- &a0 [1]\n" + "".join(f"- &a{i + 1} [*a{i}]\n" for i in range(999))),
        "levels of nesting",
    ),
    "laughs.yaml": ("load", text(lambda: LAUGHS), "behind aliases"),
    "solutions.yaml": ("read_benchmarks", text(lambda: LISTED_LAUGHS), "behind aliases"),
    "weights.yaml": ("load", text(lambda: "mlp: [" + "0, " * 9_000_000 + "]"), "items in one list"),
    "deep.dat": ("load", lambda x: x.write_bytes(b"\x91" * 500 + b"\x01"), "levels of nesting"),
    "long.dat": ("load", lambda x: x.write_bytes(b"\xdd\xff\xff\xff\xff"), "exceeds"),
    "kernels.csv": (
        "read_benchmarks",
        text(lambda: wide_text([f"k{i}" for i in range(limits.KERNELS + 1)], [])),
        f"more than {limits.KERNELS:,} kernels",
    ),
    "cells.csv": (
        "read_benchmarks",
        text(lambda: "m,n,k,kernel,us\n" + "".join(f"{i},1,1,k{i},1\n" for i in range(1, 20_000))),
        f"more than {limits.CELLS:,} cells",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("name", CASES)
def test_refused_under_a_cap_on_memory_and_time(python, tmp_path, name):
    reader, write, message = CASES[name]
    write(tmp_path / name)
    result = python("-c", CAPPED, reader, tmp_path / name)
    assert result.out.startswith(str(tmp_path / name))
    assert message in result.out.removeprefix(str(tmp_path / name))


def test_network_size(tmp_path):
    half = [0.0] * (limits.WEIGHTS // 2 + 1)
    for mlp, message in (
        ({"dense": {"weight": half, "bias": half}}, "weights"),
        ({"res_blocks": [{}] * 65}, "blocks"),
    ):
        (tmp_path / "x.dat").write_bytes(msgpack.packb({"table": [0], "mlp": mlp}))
        with pytest.raises(ms.InputError, match=f"more than .* {message}"):
            ms.load(tmp_path / "x.dat")


@pytest.mark.parametrize("read", [ms.load, ms.load_config, ms.read_benchmarks])
def test_no_code_runs(tmp_path, read):
    (tmp_path / "x.yaml").write_text(f"!!python/object/apply:os.mkdir ['{tmp_path}/ran']\n")
    with pytest.raises(ms.InputError, match=r"line 1: the tag .* is not allowed"):
        read(tmp_path / "x.yaml")
    assert not (tmp_path / "ran").exists()
