import os

import pytest

from mlp_select.cli import keep_compiled_code

SETTING = "JAX_COMPILATION_CACHE_DIR"


@pytest.mark.parametrize(
    ("given", "home", "expected"),
    [(None, "", "mlp-select"), ("own", "", "own"), (None, "file", "")],
)
def test_the_cache_is_the_users_choice_and_never_an_error(
    monkeypatch, tmp_path, given, home, expected
):
    (tmp_path / "file").touch()
    environment = {"XDG_CACHE_HOME": str(tmp_path / home)} | ({SETTING: given} if given else {})
    monkeypatch.setattr(os, "environ", environment)
    keep_compiled_code()
    assert environment.get(SETTING, "").removeprefix(f"{tmp_path}/") == expected
