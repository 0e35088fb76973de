"""Every `mlp-select` command and Python example in the README and docs/ runs."""

import re
import shlex
import shutil
from pathlib import Path

import msgpack
import pytest
import samples
import simulated_bench
import stock

import mlp_select as ms
from mlp_select.data.notes import NOTES
from mlp_select.tuning.campaign import Budget
from mlp_select.tuning.job import fitting
from mlp_select.tuning.search import search

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Return the language and the text of each example that is meant to run, in order."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture
def workspace(tmp_path, tuning, tuned, monkeypatch):
    """The files that the examples name. Training is cut short, since only the usage is tested."""
    monkeypatch.chdir(tmp_path)
    construct = ms.Config.__init__

    def cut_short(config, **settings):
        construct(config, **{**settings, "steps": 2, "samples": 200, "trees": 3})

    monkeypatch.setattr(ms.Config, "__init__", cut_short)
    for name in ("tuning", "retuning"):
        shutil.copytree(tuning, name)
    ms.save(tuned, "old")
    samples.benchmarks_csv(Path("benchmarks.csv"), ms.simulate(100, 4))
    Path("wrong.txt").write_text(samples.NAMES[4])
    Path("calls.log").write_text(
        "".join(map(stock.call, [samples.tuning_rows()[0][0], (64, 64, 1, 64)]))
    )
    shutil.copy("calls.log", "calls.1.log")
    stock.install(Path("rocm/lib/hipblaslt/library"))
    simulated_bench.program(Path("rocm/bin/hipblaslt-bench"))
    simulated_bench.in_this_process(monkeypatch, fake_clock=True)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(fitting, "search", lambda x, *_, **__: search(x, Budget(timings=40)))
    sizes = stock.measured_sizes(120)
    stock.bench_log(Path("bench.log"), stock.timings(sizes))
    Path("gemms.log").write_text("".join(map(stock.call, sizes[:3])))
    Path("results0.csv").write_text("Validator,PT_VERSION,2.8.0\n")
    node = samples.constant_node([0] * len(tuned.kernels), tuned.table)
    Path("built.dat").write_bytes(msgpack.packb(samples.runtime_document(node, tuned.kernels)))


def run_command(line, cli):
    words = shlex.split(line, comments=True)[1:]
    result = cli(*words)
    assert result.code == 0 or (result.code == 1 and "--max-slowdown" in line), result.err
    assert result.json if "--json" in words else result.out
    if "-o" in words:
        assert Path(words[words.index("-o") + 1]).exists() != ("--dry-run" in words)


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x)], ids=lambda x: x.name)
def test_examples(page, cli):
    names = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
        for line in text.splitlines():
            if line.startswith("mlp-select "):
                run_command(line, cli)


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_source_names_only_pages_that_exist():
    sources = [*ROOT.glob("mlp_select/**/*.py"), *ROOT.glob("mlp_select/**/*.jinja")]
    sources += ROOT.glob("configs/*.yaml")
    named = {name for x in sources for name in re.findall(r"docs/[\w-]+\.md", x.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_setting_public_name_and_count_is_documented():
    pages = {"training": ms.Config.model_fields, "reference": ms.__all__, "inputs": NOTES}
    for page, names in pages.items():
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
