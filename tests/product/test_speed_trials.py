"""The first load times plain kernels against matrix ones, and two back ends on one card."""

import json
import re

import pytest
from harness import BUILD, GREETING, TINY
from mock_gpus import Machine

FAMILIES = ["narrow_products", "wide_products", "attention", "delta_net"]

pytestmark = pytest.mark.skipif(not (BUILD / "libquern-mock-gpu.so").exists(), reason="the mock GPU is not built")


def verdict_path(machine, device):
    return machine.folder / f"cache/quern/devices/{device}.json"


def verdict(machine, device):
    return json.loads(verdict_path(machine, device).read_text())


def set_rates(machine, device, rates):
    kept = verdict(machine, device)
    for family, rate in zip(FAMILIES, rates, strict=True):
        kept[family]["rate"] = rate
    verdict_path(machine, device).write_text(json.dumps(kept))


def chosen(machine, *flags):
    return json.loads(machine.quern("fit", "-m", TINY, "-o", "json", *flags).stdout)["devices"][0]["name"]


def two_back_ends(folder, **vulkan):
    """With HIP0 checked already, and never timed."""
    machine = Machine(folder)
    machine.plug_in("HIP0", free_mib=4000)
    machine.plug_in("Vulkan0", **vulkan)
    assert "timing" not in machine.greet().stderr
    return machine


def test_the_faster_kernels_are_taken(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("HIP0", timed=True, slow_gemm="best")
    machine.plug_in("Vulkan0", timed=True, slow_gemm="plain")
    result = machine.greet()
    assert result.stdout.strip() == GREETING, result.stderr
    assert "on HIP0, the plain kernel for wide_products is" in result.stderr
    for device, level in ("HIP0", 2), ("Vulkan0", 0):
        kept = verdict(machine, device)
        assert kept["wide_products"]["level"] == level
        assert all(kept[family]["rate"] > 0 for family in FAMILIES)
        assert kept["faulty"] == {}
    again = machine.greet().stderr
    assert "timing" not in again
    assert "slower" not in again


@pytest.mark.parametrize("address", ["ffff:01:00.0", ""])
def test_the_faster_back_end_is_taken_unless_one_is_named(tmp_path, address):
    machine = two_back_ends(tmp_path, bus_address=address)
    set_rates(machine, "HIP0", [100] * 4)
    assert "timing Vulkan0 against HIP0" in machine.greet().stderr
    for rates, expected in [([108] * 4, "HIP0"), ([70, 200, 100, 900], "HIP0"), ([200, 80, 100, 100], "Vulkan0")]:
        set_rates(machine, "Vulkan0", rates)
        assert chosen(machine) == expected
    assert chosen(machine, "-dev", "HIP0") == "HIP0"
    result = machine.greet()
    assert result.stdout.strip() == GREETING, result.stderr
    assert result.stderr.count("Vulkan0 was 1.2 times as fast as HIP0 on this card") == 1
    assert "checking this model's operations on Vulkan0" in result.stderr
    assert "used" not in verdict(machine, "Vulkan0")


def test_a_faster_back_end_without_room_is_not_taken(tmp_path):
    machine = two_back_ends(tmp_path, free_mib=1)
    set_rates(machine, "HIP0", [100] * 4)
    machine.greet()
    set_rates(machine, "Vulkan0", [200] * 4)
    assert chosen(machine) == "HIP0"


def test_a_rival_that_cannot_be_opened_is_tried_once(tmp_path):
    machine = two_back_ends(tmp_path, refusal="the device was lost")
    set_rates(machine, "HIP0", [100] * 4)
    first, second = machine.greet(), machine.greet()
    assert first.stdout.strip() == second.stdout.strip() == GREETING
    assert re.search("Vulkan0 cannot be used: .*the device was lost", first.stderr)
    assert "Vulkan0" not in second.stderr


def test_a_faulty_rival_costs_no_cached_prompts(tmp_path):
    machine = two_back_ends(tmp_path)
    set_rates(machine, "HIP0", [100] * 4)
    machine.greet()
    machine.plug_in("Vulkan0", fault={"operation": "DeltaNet"})
    assert machine.greet().stdout.strip() == GREETING
    assert set(verdict(machine, "Vulkan0")["faulty"].values()) == {"never used"}
    assert chosen(machine) == "HIP0"
