import atexit
import json
import logging
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

# Set before JAX and NumPy load, and inherited by fresh interpreters. A tiny fit is nearly all
# compiling, so every process shares one cache; and the workers already fill the cores.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".cache/jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="mlp-select-tests-")  # For `autotune`.
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT"):
    os.environ.setdefault(name, "1")

pytest.register_assert_rewrite("reference")

import jax  # noqa: E402
import samples  # noqa: E402

import mlp_select as ms  # noqa: E402
from mlp_select.cli import main  # noqa: E402

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("MLP_SELECT_SHARED"):
        pytest.skip("MLP_SELECT_SHARED does not name the folder of real data")
    return Path(os.environ["MLP_SELECT_SHARED"]).resolve()


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def tuning(tmp_path_factory):
    return samples.tuning_folder(tmp_path_factory.mktemp("tuning"))


@pytest.fixture(scope="session")
def tuned(tuning):
    return ms.fit(ms.read_benchmarks(tuning), samples.TINY)


@pytest.fixture
def folder(tuned, tmp_path):
    ms.save(tuned, tmp_path / "selector")
    return tmp_path / "selector"


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.yaml").write_text(samples.TINY_YAML)
    return tmp_path / "tiny.yaml"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process. Any exception that it lets out fails the test."""
    logger = logging.getLogger("mlp_select")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlp-select", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def script(root, monkeypatch, capsys):
    """Run a script of train/ or export/ in this process, and give what it printed."""

    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(str(root / path), run_name="__main__")
        return Result(0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def python():
    """Run a fresh interpreter, and check its exit status."""

    def run(*arguments, code=0, env=None, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            env={**os.environ, **(env or {})},
            **{"timeout": 600, **options},
        )
        assert done.returncode == code, done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    return run
