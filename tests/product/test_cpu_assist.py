"""The CPU's part in a short prompt's experts, beside a mock GPU and a simulated one."""

import json

import pytest
from harness import EXPECTED, MIXTURE, error_line, simulated_server
from mock_gpus import Machine
from test_expert_cache import counted, mixture_with_one_cache
from test_fit import plan

TIMED = "an expert reaches HIP0"


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.plug_in("HIP0")
    return machine


def change_costs(folder, **seconds):
    (path,) = folder.glob("cache/quern/devices/*.json")
    kept = json.loads(path.read_text())
    (costs,) = kept["expert_costs"].values()
    assert costs["to_fetch"] > 0 and costs["to_read"] + costs["for_row"] > 0
    costs.update(seconds)
    path.write_text(json.dumps(kept))


@pytest.mark.parametrize("placement", ["-ncmoe 2", "--expert-cache 25%"])
def test_costs_are_timed_once_and_decide_whether_the_cpu_assists(machine, placement):
    def timed_and_assisted(*flags):
        tests = "-p 256 -ub 256 -n 0 -r 1 --tile-shape 0 --trace".split()
        result = machine.quern("bench", "-m", MIXTURE, *tests, *placement.split(), *flags)
        assert result.returncode == 0, result.stderr
        # Only rows that go to the CPU are unpacked.
        return TIMED in result.stderr, "\nunpack" in result.stderr

    assert timed_and_assisted("--cpu-assist", "off") == (False, False)
    assert timed_and_assisted()[0]
    change_costs(machine.folder, to_fetch=1e-6, to_read=1, for_row=0)
    assert timed_and_assisted() == (False, False)
    assert timed_and_assisted("--cpu-assist", "ON") == (False, True)
    change_costs(machine.folder, to_fetch=1)
    assert timed_and_assisted() == (False, True)
    assert timed_and_assisted("--cpu-assist", "off") == (False, False)
    change_costs(machine.folder, to_fetch="damaged")
    assert timed_and_assisted()[0]


@pytest.mark.parametrize("check", ["--device-check 0", "--device-check 120"])
def test_a_card_gives_up_its_own_layout_only_where_that_pays(machine, check):
    machine.plug_in("HIP0", own_layout=True)

    def start(*flags):
        result = machine.greet(*check.split(), "--expert-cache", "25%", "-n", 1, *flags, model=MIXTURE)
        assert result.returncode == 0, result.stderr
        return result.stderr

    changed = "the card takes the shared GEMV"
    assert changed not in start()
    assert changed in start("--cpu-assist", "on")
    change_costs(machine.folder, to_fetch=1, to_read=0.5, for_row=0)
    assert changed in start()
    in_fp8 = start("--products", "fp8")
    assert changed not in in_fp8 and "fp8 products do not work with that" in in_fp8


def test_without_assistance_no_memory_is_planned_for_it():
    def planned(mode):
        card, host = plan(MIXTURE, "--card", "8G", "-c", 4096, "--expert-cache", "25%", "--cpu-assist", mode)["devices"]
        return card["planned_bytes"], host["breakdown"]["program"]

    assert all(off < auto for off, auto in zip(planned("off"), planned("auto"), strict=True))


def test_a_reply_does_not_depend_on_what_is_cached(tmp_path):
    def reply(server, first):
        request = {"prompt": EXPECTED["moe"][1]["tokens"][first : first + 13], "n_predict": 3, "n_probs": 4}
        return server.post("/completion", {**request, "temperature": 0, "cache_prompt": False})[
            "completion_probabilities"
        ]

    flags = (mixture_with_one_cache(tmp_path), *"-c 256 --spec-type none --expert-cache 50% --cpu-assist".split())
    with simulated_server(tmp_path, *flags, "off") as server:
        alone = reply(server, 0)
    with simulated_server(tmp_path, *flags, "on"):
        change_costs(tmp_path, to_fetch=4, to_read=1, for_row=0)
    with simulated_server(tmp_path, *flags, "on") as server:
        first = reply(server, 0)
        reply(server, 100)
        assert reply(server, 0) == first != alone
        assert counted(server, "misses") > 0


def test_nothing_is_timed_for_experts_that_fit(machine):
    result = machine.greet("--device-check", 0, model=MIXTURE)
    assert result.returncode == 0 and TIMED not in result.stderr


def test_a_bad_value_is_named():
    assert "--cpu-assist" in error_line("fit", "-m", MIXTURE, "--cpu-assist", "50%")


@pytest.mark.parametrize("name", ["gemma4-experts", "gpt-oss", "nemotron-h-latent"])
def test_post_norms_biases_and_latent_experts_agree_with_transformers(machine, name):
    pytest.importorskip("transformers")
    from family_checkpoints import largest_error, random_tokens, write_checkpoint

    folder = machine.folder / name
    folder.mkdir()
    model, _ = write_checkpoint(folder, name)
    flags = "--device-check 0 -ctk f32 -ctv f32".split()
    assert TIMED in machine.greet(*flags, "--cpu-moe", "-n", 1, model=folder).stderr
    change_costs(machine.folder, to_fetch=1, to_read=0.5, for_row=0)
    for placement in (["--cpu-moe"], ["--expert-cache", "25%"]):
        with machine.serve(*flags, *placement, "--cache-disk", 0, model=folder) as server:
            assert largest_error(server, model, random_tokens(150), 0) < 2e-3
