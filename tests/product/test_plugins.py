"""Loading plug-ins, and choosing among the back ends that offer a card."""

import json
import re
import shutil
import subprocess

import pytest
from harness import BUILD, GREETING, ROOT, TINY, quern
from mock_gpus import Machine

PLUGINS = sorted(BUILD.glob("libquern-*.so"))
BACKENDS = {"cuda": "CUDA", "hip": "HIP", "sycl": "SYCL", "vulkan": "Vulkan"}
# What each says once it has been loaded and has asked its vendor's runtime.
NO_DEVICE = {
    "CUDA": "no NVIDIA driver or GPU can be used: ",
    "HIP": "no ROCm-capable device|hipErrorNoDevice",
    "SYCL": "no device found",
    "Vulkan": "no device found|no driver is installed",
}
needs_mock = pytest.mark.skipif(not (BUILD / "libquern-mock-gpu.so").exists(), reason="the mock GPU is not built")


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda path: path.name)
def test_every_symbol_of_a_plug_in_is_defined(plugin):
    listing = subprocess.run(["ldd", "-r", plugin], capture_output=True, text=True)
    assert not re.findall(r".*(?:undefined symbol|not found).*", listing.stdout + listing.stderr)


@pytest.mark.parametrize(
    "name", [name for backend, name in BACKENDS.items() if BUILD / f"libquern-{backend}.so" in PLUGINS]
)
def test_a_built_back_end_gets_as_far_as_its_driver(name):
    line = next(line for line in quern("--list-devices").stdout.splitlines() if line.startswith(f"  {name}"))
    assert re.match(rf"  {name}\d+: ", line) or re.search(NO_DEVICE[name], line), line


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
def test_a_plug_in_of_the_first_release_is_refused(tmp_path):
    machine = Machine(tmp_path)
    # Its table began with these two numbers. The functions that followed are null here, so a call would crash.
    source = 'extern "C" const void* quern_backend_table() { static unsigned table[99]{4, 0x5acdd8a8}; return table; }'
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libquern-hip.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert re.search("HIP: .* comes from another version of Quern", machine.quern("devices").stdout)


def test_any_change_to_the_interface_makes_another_version(tmp_path):
    for folder in ("device", "formats"):
        shutil.copytree(ROOT / "src" / folder, tmp_path / folder)

    def digest(version="1"):
        options = [f"-DOUTPUT={tmp_path}/digest.cpp", f"-DSOURCE={tmp_path}", f"-DVERSION={version}"]
        subprocess.run(["cmake", *options, "-P", ROOT / "cmake/interface_digest.cmake"], check=True)
        return (tmp_path / "digest.cpp").read_text()

    digests = [digest(), digest("2")]
    assert digest() == digests[0]
    for header in ("device/operations.h", "device/sampling.h", "formats/tensor_type.h"):
        with (tmp_path / header).open("a") as file:
            file.write("struct Added {};\n")
        digests.append(digest())
    assert len(set(digests)) == len(digests)


@needs_mock
def test_rocm0_is_hip0(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("HIP0")
    assert machine.greet("-dev", "ROCm0", "--device-check", 0).stdout.strip() == GREETING
    plan = machine.quern("fit", "-m", TINY, "-dev", "rocm0,CPU", "--output-device", "ROCM0", "-o", "json")
    assert [device["name"] for device in json.loads(plan.stdout)["devices"]] == ["CPU", "HIP0"]


@needs_mock
def test_a_card_that_one_back_end_cannot_open_goes_to_the_next(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("CUDA0", refusal="it has compute capability 6.1")
    machine.plug_in("Vulkan0")
    result = machine.greet("--device-check", 0)
    assert result.stdout.strip() == GREETING, result.stderr
    assert result.stderr.count("compute capability 6.1. Going on with Vulkan0 in its place") == 1
    assert json.loads(machine.quern("fit", "-m", TINY, "-o", "json").stdout)["devices"][0]["name"] == "Vulkan0"


@needs_mock
def test_an_unusable_card_does_not_stop_another(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("CUDA0", refusal="it has compute capability 6.1")
    assert "compute capability 6.1. Choose another device with -dev" in machine.greet("--device-check", 0).stderr
    machine.plug_in("HIP0", bus_address="ffff:02:00.0")
    result = machine.greet("--device-check", 0)
    assert result.stdout.strip() == GREETING, result.stderr
    assert "Going on without that card" in result.stderr


@needs_mock
def test_a_card_that_fails_one_back_end_s_check_goes_to_the_next_unless_it_was_named(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("HIP0", fault={"operation": "DeltaNet"})
    machine.plug_in("Vulkan0")
    result = machine.greet()
    assert result.stdout.strip() == GREETING, result.stderr
    assert re.search("HIP0 cannot run .* was wrong in DeltaNet.* Going on with Vulkan0", result.stderr)
    named = machine.greet("-dev", "HIP0")
    assert named.returncode == 1
    assert named.stderr.strip().endswith("Choose another device with -dev, such as Vulkan0")
