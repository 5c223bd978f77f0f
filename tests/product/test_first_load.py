"""The first-load check of a model's own operations, on mock GPUs with one fault each."""

import json

import pytest
from harness import BUILD, GREETING, MIXTURE, TINY, user
from mock_gpus import ATTENTION, DELTA_NET, NARROW, WIDE, Machine

pytestmark = pytest.mark.skipif(not (BUILD / "libquern-mock-gpu.so").exists(), reason="the mock GPU is not built")

PROJECTOR = TINY.with_name("tiny-mmproj-f16.gguf")
FAMILIES = ["narrow_products", "wide_products", "attention", "delta_net"]
CHECKING = "checking this model's operations"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def demoted(result):
    assert result.returncode == 0, result.stderr
    return [name for name in FAMILIES if f"slower plain kernel for {name}" in result.stderr]


# The checks that need no model pass with each of these.
FAULTS = {
    "embedding": ({"operation": "Embed", "family": NARROW}, []),
    "head": ({"operation": "Head", "family": NARROW}, []),
    "sampling": ({"operation": "Sample", "family": NARROW}, []),
    "drafter": ({"operation": "JoinHidden", "family": NARROW}, []),
    "q5_K at one row": ({"operation": "ProjectAdd", "type": "q5_K", "rows": [1, 1], "family": NARROW}, []),
    "17 generated rows": ({"operation": "GateUp", "prompt": False, "rows": [17, 64], "family": NARROW}, []),
    "a short prompt": ({"operation": "Project", "prompt": True, "rows": [2, 16], "family": WIDE}, []),
    "a long prompt": ({"operation": "GateUp", "rows": [600, 9999], "family": WIDE}, ["-ub", 1024]),
    "f16 KV": ({"operation": "Attention", "type": "f16", "family": ATTENTION}, []),
    "q4_0 KV": ({"operation": "Attention", "type": "q4_0", "family": ATTENTION}, ["-ctk", "q4_0"]),
    "heads of images": ({"operation": "Attention", "head_size": 96, "family": ATTENTION}, ["--mmproj", PROJECTOR]),
    "DeltaNet's short prompt": ({"operation": "DeltaNet", "prompt": True, "rows": [20, 64], "family": DELTA_NET}, []),
}
IN_EVERY_RUN = {"q5_K at one row", "f16 KV"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in IN_EVERY_RUN else pytest.mark.release) for name in FAULTS]
)
def test_a_fault_in_what_the_model_runs_is_found(machine, name):
    fault, flags = FAULTS[name]
    machine.plug_in("HIP0", fault=fault)
    result = machine.greet(*flags)
    assert demoted(result) == [FAMILIES[fault["family"]]]
    assert f"it was wrong in {fault['operation']}" in result.stderr
    assert result.stdout.strip() == GREETING


@pytest.mark.release
def test_a_fault_that_outlasts_its_family_s_demotion_makes_every_kernel_plain(machine):
    """Prompts are the GEMM's to answer for, but a back end may give the shortest to its GEMV."""
    machine.plug_in("HIP0", fault={"operation": "Project", "prompt": True, "rows": [2, 8], "family": NARROW})
    result = machine.greet()
    assert "it was wrong in Project" in result.stderr
    assert result.stdout.strip() == GREETING


def test_each_verdict_is_remembered_and_holds_only_for_models_that_need_it(machine):
    machine.plug_in("HIP0", fault={"operation": "Experts", "type": "q4_K", "family": NARROW, "rows": [1, 64]})
    for first_time in (True, False):
        dense, mixture = machine.greet("-n", 1), machine.greet("-n", 1, model=MIXTURE)
        assert (demoted(dense), demoted(mixture)) == ([], ["narrow_products"])
        assert (CHECKING in dense.stderr, CHECKING in mixture.stderr) == (first_time, first_time)
    assert CHECKING in machine.greet("-n", 1, "-ctk", "q8_0").stderr


@pytest.mark.release
def test_a_back_end_that_cannot_run_the_model_gives_way_and_is_not_tried_again(machine):
    machine.plug_in("HIP0", fault={"operation": "Sample"})
    machine.plug_in("Vulkan0")
    for first_time in (True, False):
        result = machine.greet()
        assert result.stdout.strip() == GREETING, result.stderr
        assert "HIP0 cannot run this model: it was wrong in Sample" in result.stderr
        assert (f"{CHECKING} on HIP0" in result.stderr) == first_time


@pytest.mark.release
def test_damaged_verdicts_of_probes_only_cost_a_new_check(machine, tmp_path):
    machine.plug_in("HIP0")
    machine.greet("-n", 1)
    path = tmp_path / "cache/quern/devices/HIP0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"probes": [1]}))
    result = machine.greet()
    assert CHECKING in result.stderr
    assert result.stdout.strip() == GREETING


def test_prompts_that_a_faulty_kernel_may_have_written_are_dropped_once(machine):
    fault = {"operation": "Attention", "type": "f16", "family": ATTENTION}

    def cached_tokens(*flags):
        messages = [{"role": "system", "content": "Be brief and exact. " * 36}, user("Hello")]
        with machine.serve(*flags) as server:
            return server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})["timings"]["cache_n"]

    machine.plug_in("HIP0")
    assert cached_tokens("--device-check", 0) == 0
    assert cached_tokens("--device-check", 0) > 256
    # Another command finds the fault, and the next server runs on another device.
    machine.plug_in("HIP0", fault=fault)
    assert demoted(machine.greet("-n", 1)) == ["attention"]
    assert cached_tokens("-dev", "CPU", "-t", 1) == 0
    # After an upgrade the same fault is found again, but that kernel has written nothing since.
    machine.plug_in("HIP0", fault=fault)
    assert cached_tokens() > 256
