import pytest
import stock

import mlp_select as ms
from mlp_select.problems.problem_type import named
from mlp_select.rocm.stock.conditions import chips_of, cu_count_of, device_named, parse_device
from mlp_select.rocm.stock.folder import open_library


@pytest.mark.parametrize(
    ("name", "model", "cu_count"),
    [
        ("AMD Instinct MI300X", "MI300X", 304),
        ("AMD Instinct MI300X VF", "MI300X", 304),
        ("AMD Instinct MI308X HF VF", "MI308X", 80),
        ("AMD Instinct MI355 OAM", "MI355X", 256),
        ("amd instinct mi250", "MI250", 104),
        ("AMD Instinct MI250X / MI250", "", None),
        ("AMD Instinct MI455X", "MI455X", None),
        ("AMD Radeon Graphics", "", None),
        ("AMD Radeon RX 7900 XTX", "RX7900XTX", None),
        ("AMD Radeon AI PRO R9700", "R9700", None),
    ],
)
def test_the_model_is_found_anywhere_in_a_real_name(name, model, cu_count):
    device = device_named(name, "gfx942")
    assert (device.model, cu_count_of(device)) == (model, cu_count)
    assert parse_device(f"{name} gfx942:xnack-") == device


def test_a_chip_id_tells_what_the_name_does_not():
    assert cu_count_of(parse_device("AMD Radeon Graphics 0x74a2")) == 80
    assert cu_count_of(parse_device("MI300X 38cu")) == 38
    assert chips_of(parse_device("MI355X")) == {0x75A0, 0x75A3}
    assert chips_of(parse_device("MI355X 75b3")) == {0x75A0, 0x75B3}


def test_a_stepping_is_an_architecture_of_its_own(tmp_path):
    def processor(documents):
        documents["top"]["library"]["rows"][0]["predicate"]["value"]["value"] = "gfx1250"

    for folder in ("gfx1250", "gfx1250v0", "gfx1250-strict"):
        top = stock.install(tmp_path / folder, change=processor) / "TensileLibrary_lazy_gfx942.dat"
        top.rename(top.with_name(top.name.replace("gfx942", folder.removesuffix("v0"))))
    library = open_library(tmp_path)
    assert library.folders == {x: tmp_path / x for x in ("gfx1250", "gfx1250-strict")}
    lookup = library.lookup(ms.Problem("NN", "fp16", device=parse_device("gfx1250-strict")))
    assert lookup.pick(stock.IN_EXACT) == 2
    assert lookup.shard(stock.EXACT).path.parent.name == "gfx1250-strict"
    assert not named("gfx1250", {0: "gfx1250-strict 256cu"}, {})
