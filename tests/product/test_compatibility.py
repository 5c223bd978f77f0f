"""The two promises: a release's flags and JSON fields keep working, and so does what it stored."""

import json
import tarfile

import pytest
import released
from harness import BUILD, ROOT, TINY, Server, quern
from mock_gpus import Machine

RELEASES = sorted((ROOT / "tests/fixtures").glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """Its files are where conftest.py has the program look."""
    with tarfile.open(request.param / "stored.tar.xz") as archive:
        archive.extractall(tmp_path)
    released.pinned_model()
    return json.loads((request.param / "shown.json").read_text()) | json.loads(
        (request.param / "offered.json").read_text()
    )


def test_flags_and_variables_remain(release):
    now = released.flags()
    for command, flags in release["flags"].items():
        assert flags.items() - now[command].items() == set(), command
    variables, foreign_flags = released.settings_page()
    assert set(release["variables"]) - set(variables) == set()
    assert set(release["foreign_flags"]) - set(foreign_flags) - set(now["serve"]) == set()


def test_json_fields_remain(release, tmp_path):
    now = released.fields(tmp_path)
    lost = {name: set(fields) - set(now[name]) for name, fields in release["fields"].items()}
    assert {name: fields for name, fields in lost.items() if fields} == {}


def test_presets_open_and_take_another_beside_them(release, tmp_path):
    assert quern("presets").stdout == release["presets"]
    plan = json.loads(quern("fit", "--preset", "coding", "-dev", "CPU", "-o", "json").stdout)
    assert (plan["n_ctx"], plan["type_k"]) == (512, "q8_0")
    before = (tmp_path / "config/quern/presets.ini").read_text()
    quern("presets", "save", "other", "-c", 256, check=True)
    assert (tmp_path / "config/quern/presets.ini").read_text().startswith(before)


def test_the_history_opens_whole_and_compares_with_a_new_run(release):
    quern("bench", "--lane", "64+8", "-r", 2, "-m", TINY, "-dev", "CPU", "-t", 1, check=True)
    runs = quern("history", "-o", "jsonl").stdout.splitlines()
    assert list(map(json.loads, runs[1:])) == list(map(json.loads, release["history"].splitlines()))
    assert "95% between" in quern("history", "compare", 1, 3).stdout


def stored_tokens(server, release):
    """The stored prompt, and the first token of its answer."""
    prompt = server.post("/apply-template", {"messages": released.STORED_REQUEST})["prompt"]
    return server.post("/tokenize", {"content": prompt})["tokens"] + release["first_tokens"]


def cached_tokens(server, release):
    """The words to repeat lie in the cached part, so only right pages and a right state give them."""
    reply = server.post("/completion", {"prompt": stored_tokens(server, release), "n_predict": 60})
    assert reply["content"].endswith(released.WORDS)
    return reply["timings"]["cache_n"]


# What the command line meant when it stored the prompt, and what it may come to mean.
DRAFTER_CHANGES = [
    ("no-drafter", ["--spec-type", "none"]),
    ("defaults", []),
    ("no-drafter", []),
    ("no-drafter", ["-md", TINY]),
    ("defaults", ["-md", TINY]),
    ("defaults", ["--spec-type", "none"]),
]


@pytest.mark.parametrize("stored, flags", DRAFTER_CHANGES)
def test_a_cached_prompt_resumes_whichever_drafter_is_now_chosen(release, tmp_path, stored, flags):
    with Server(*released.cache_flags(tmp_path / stored), *flags, model=released.MODEL) as server:
        assert cached_tokens(server, release) == release["slots"][stored]


@pytest.mark.parametrize("stored, flags", DRAFTER_CHANGES)
def test_a_saved_slot_is_restored_whichever_drafter_is_now_chosen(release, tmp_path, stored, flags):
    with Server(*released.cache_flags(tmp_path / stored), "--cache-disk", 0, *flags, model=released.MODEL) as server:
        restored = server.post("/slots/0?action=restore", {"filename": "slot.bin"})["n_restored"]
        assert cached_tokens(server, release) == restored == release["slots"][stored]


def test_a_conversation_goes_on_across_a_change_of_drafter_and_a_restart(release, tmp_path):
    cached = []
    for added in (100, 101):
        with Server(*released.cache_flags(tmp_path / "no-drafter"), model=released.MODEL) as server:
            prompt = stored_tokens(server, release) + [100] * added
            cached.append(server.post("/completion", {"prompt": prompt, "n_predict": 1})["timings"]["cache_n"])
    assert cached == [release["slots"]["no-drafter"], len(prompt) - 1]


def test_a_damaged_entry_of_another_drafter_is_read_again(release, tmp_path):
    state = next((tmp_path / "no-drafter/prompts").glob("*.state"))
    state.write_bytes(state.read_bytes()[:-1] + b"?")
    with Server(*released.cache_flags(tmp_path / "no-drafter"), model=released.MODEL) as server:
        assert cached_tokens(server, release) == 0
    assert not state.exists()


def test_pages_are_converted_when_a_drafter_leaves_room_only_for_q8_0(release, tmp_path):
    flags = ["-c", 32768, "-np", 1, "-ub", 64, "-cram", 0]
    fit = quern("fit", "-m", released.MODEL, "-dev", "CPU", "--spec-type", "none", *flags, "-o", "json")
    plan = json.loads(fit.stdout)
    flags += ["--memory-limit", plan["devices"][0]["planned_bytes"] // 2**20 + 8]
    for more, kv_type in ((["--spec-type", "none"], "f16"), ([], "q8_0")):
        with Server(*released.cache_flags(tmp_path / "no-drafter"), *flags, *more, model=released.MODEL) as server:
            assert server.post("/api/state", {})["model"]["plan"]["type_k"] == kv_type
            if kv_type == "q8_0":
                assert cached_tokens(server, release) == release["slots"]["no-drafter"]


def test_pages_are_converted_under_a_drafters_file_too(release, tmp_path):
    flags = [*released.cache_flags(tmp_path), "--cache-disk", 0, "-np", 1, "-md", TINY]
    with Server(*flags, "-ctk", "q8_0", "-ctv", "q8_0", model=released.MODEL) as server:
        server.chat(released.STORED_REQUEST, max_tokens=1)
        saved = server.post("/slots/0?action=save", {"filename": "slot.bin"})["n_saved"]
    with Server(*flags, model=released.MODEL) as server:
        assert server.post("/api/state", {})["model"]["plan"]["type_k"] == "f16"
        restored = server.post("/slots/0?action=restore", {"filename": "slot.bin"})["n_restored"]
        assert cached_tokens(server, release) == restored == saved


def test_another_model_or_a_named_kv_type_takes_nothing(release, tmp_path):
    for flags, model in ((["-ctk", "q8_0"], released.MODEL), ([], TINY)):
        with Server(*released.cache_flags(tmp_path / "no-drafter"), *flags, model=model) as server:
            assert server.request("/slots/0?action=restore", {"filename": "slot.bin"})[0] == 400
            assert cached_tokens(server, release) == 0


@pytest.mark.skipif(not (BUILD / "libquern-mock-gpu.so").exists(), reason="the mock GPU is not built")
def test_a_gpu_with_a_known_fault_keeps_its_prompts_under_the_default_products(release, tmp_path):
    machine = Machine(tmp_path)
    # The release's verdict has refused this kernel already, so it wrote nothing.
    machine.plug_in("HIP0", fault={"operation": "DeltaNet", "family": 3})
    with machine.serve(*released.cache_flags(tmp_path / "defaults"), model=released.MODEL) as server:
        assert "slower plain kernel for delta_net" in server.log()
        assert cached_tokens(server, release) == release["slots"]["defaults"]
