import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from harness import BUILD, GREETING, QUERN, ROOT, TINY, Server, error_line, user, wait_for
from serving import Server as AnyServer
from test_fit import plan

needs_mpi = pytest.mark.skipif(not (BUILD / "libquern-mpi.so").exists(), reason="there is no MPI")


def synthetic(path, *arguments):
    subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", *arguments[:2], path, *arguments[2:]], check=True)
    return path


def greeting(server):
    return server.chat([user("Hello!")], temperature=0, logprobs=True)["choices"][0]


@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_each_card_holds_its_share_of_the_27b(tmp_path, count):
    model = synthetic(tmp_path / "m.gguf", "27b", "q4_k_m", "--hollow")
    cards = plan(model, "--card", ",".join(["32768"] * count), "-sm", "tensor")["devices"][:count]
    weights = [card["breakdown"]["weights"] for card in cards]
    assert max(weights) <= (1 / count + 0.1) * sum(weights)


@pytest.mark.parametrize(("mix", "context"), [("q3_k_s", 131072), ("q4_k_m", 98304)])
@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_two_cards_of_16_gb_hold_a_long_context(tmp_path, mix, context, mode):
    chosen = plan(
        synthetic(tmp_path / "m.gguf", "27b", mix, "--hollow"), "--card", "16000,16000", "-sm", mode, "-c", context
    )
    assert (chosen["drafter"], chosen["host_feed_forward_layers"]) == ("draft-mtp", 0)


def test_a_smaller_card_gets_less(tmp_path):
    small, large, _ = plan(synthetic(tmp_path / "m.gguf", "27b", "q4_k_m", "--hollow"), "--card", "8000,24000")[
        "devices"
    ]
    assert 2 * small["planned_bytes"] < large["planned_bytes"]


@pytest.mark.release
def test_the_27b_slice_agrees_three_ways(tmp_path):
    model = synthetic(tmp_path / "m.gguf", "27b", "q4_k_m", "--layers", "4", "--vocab", "4096")
    request = {"prompt": list(range(300, 330)), "n_predict": 1, "n_probs": 4096 // 4}
    answers = []
    for flags in ([], ["-dev", "CPU,CPU,CPU"], ["-dev", "CPU,CPU,CPU", "-sm", "tensor"]):
        with Server("-c", "256", "--spec-type", "none", *flags, model=model) as server:
            top = server.post("/completion", {**request, "cache_prompt": False})["completion_probabilities"][0]
        answers.append({entry["id"]: entry["logprob"] for entry in top["top_logprobs"]})
    for other in answers[1:]:
        for token in list(answers[0])[:20]:
            assert math.exp(other[token]) == pytest.approx(math.exp(answers[0][token]), rel=0.1)


def test_flags_order_the_devices():
    def names(*flags):
        return [device["name"] for device in plan(TINY, "-dev", "cpu,Reference", "-c", "256", *flags)["devices"]]

    assert names("-ts", "1,1") == ["CPU", "Reference"]
    assert names("-ts", "1,1", "--output-device", "CPU") == names("-ts", "1,1", "-mg", "0") == ["Reference", "CPU"]
    assert names("-sm", "none", "-mg", "1") == names("-ts", "0,1") == ["Reference"]
    assert "3 shares for 2 devices" in error_line("fit", "-m", TINY, "-dev", "CPU,CPU", "-ts", "1,1,1")


class Ranks(Server):
    def __init__(self, *flags, elsewhere=()):
        arguments = ["-m", TINY, "-dev", "CPU", "-t", "1", "-c", "4096", "--cache-disk", "0", *flags]
        if elsewhere:
            arguments += [":", "-n", "1", *elsewhere, QUERN]
        AnyServer.__init__(
            self, QUERN, arguments, ["mpirun.mpich", "-disable-auto-cleanup", "-n", "1" if elsewhere else "2"]
        )
        self.pids = self.ranks()

    def ranks(self):
        def children(process):
            return subprocess.run(["pgrep", "-P", str(process)], capture_output=True, text=True).stdout.split()

        ranks = [int(rank) for proxy in children(self.process.pid) for rank in children(proxy)]
        return {int(re.search(rb"PMI_RANK=(\d)", Path(f"/proc/{pid}/environ").read_bytes())[1]): pid for pid in ranks}

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.kill(self.pids[0], signal.SIGTERM)
        self.process.wait(timeout=60)


@pytest.mark.release
@needs_mpi
@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_two_ranks_give_the_bits_of_two_devices(mode):
    flags = ["-sm", mode, "-ts", "1,1", "-c", "4096", "--cache-disk", "0"]
    with Server("-dev", "CPU,CPU", *flags) as server, Ranks(*flags) as ranks:
        assert greeting(ranks)["message"]["content"] == GREETING
        assert greeting(server)["logprobs"] == greeting(ranks)["logprobs"]
    assert ranks.process.returncode == 0


@pytest.mark.release
@needs_mpi
@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_ranks_in_separate_network_namespaces_answer_over_tcp(monkeypatch):
    def ip(words):
        return subprocess.check_output(["ip", *words.split()], text=True)

    name = f"quern{os.getpid()}"
    ip(f"netns add {name}")
    try:
        ip(f"link add {name} type veth peer name {name} netns {name}")
        ip(f"-n {name} link set lo up")
        for side, number in (("", 1), (f"-n {name}", 2)):
            ip(f"{side} address add 198.18.77.{number}/30 dev {name}")
            ip(f"{side} link set {name} up")
        for variable, value in {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": name}.items():
            monkeypatch.setenv(variable, value)
        with Ranks("-sm", "tensor", elsewhere=["ip", "netns", "exec", name]) as ranks:
            assert greeting(ranks)["message"]["content"] == GREETING
        assert json.loads(ip(f"-j -s link show {name}"))[0]["stats64"]["tx"]["bytes"] > TINY.stat().st_size / 4
    finally:
        ip(f"netns delete {name}")


@pytest.mark.release
@needs_mpi
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_a_silent_or_dead_rank_fails_the_request(fate):
    with Ranks(elsewhere=["sh", "-c", '"$0"; exit']) as ranks:
        other = int(subprocess.check_output(["pgrep", "-P", str(ranks.pids[1])]))
        os.kill(other, fate)
        start = time.monotonic()
        status, answer = ranks.request("/v1/chat/completions", {"messages": [user("Hello!")]})
        print(f"failed after {time.monotonic() - start:.1f} s")
        wait_for(lambda: ranks.request("/health")[0] == 503)
        if fate == signal.SIGSTOP:
            os.kill(other, signal.SIGKILL)
    assert (status, answer["error"]["message"]) == (500, "MPI rank 1 has stopped answering")
