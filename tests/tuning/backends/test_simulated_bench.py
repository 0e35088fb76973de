"""The simulated bench picks as TensileLite's own code does, and owes nothing to the product."""

import csv
import shutil

import simulated_bench


def test_it_gives_tensilelites_picks(shared, tmp_path):
    golden, machine = shared / "golden/stock", simulated_bench.Machine()
    for folder in ("library", "patched"):
        shutil.copytree(
            golden / folder, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
        tmp_path.chmod(0o700)
    call = {"types": ("f16_r", "f8_fnuz_r", "f16_r", "f16_r"), "scale": 1, "workspace": 128 << 20}
    _, *rows = csv.reader((golden / "picks-nn.csv").read_text().splitlines())
    for row in rows[::40]:
        *size, stock, patched = map(int, row)
        picks = [machine.pick(x, size, **call) or -1 for x in (golden / "library", tmp_path)]
        assert picks == [stock, patched], size


def test_it_imports_nothing_of_the_product(python, root):
    code = "import reference, simulated_bench, sys; assert 'mlp_select' not in sys.modules"
    python("-c", code, cwd=root / "tests")
