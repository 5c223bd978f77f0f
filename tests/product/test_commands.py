import csv
import json
import re

import pytest
from harness import GREETING, ROOT, TINY, error_line, quern


def test_one_answer():
    result = quern("run", "-m", TINY, "-p", "Hello", "--temp", "0")
    assert result.stdout == GREETING + "\n"
    assert "A greeting." in result.stderr and "tokens/s" in result.stderr


def test_a_chat_reuses_its_earlier_turns():
    result = quern("run", "-m", TINY, "--temp", "0", input="Hello\r\nRepeat: table river\r\n")
    assert result.stdout.splitlines() == [GREETING, "table river"]
    assert int(re.findall(r"\((\d+) cached\)", result.stderr)[1]) > 0


@pytest.mark.parametrize("saved", [b"Hello", b"\xef\xbb\xbfHello\r\n"])
def test_a_prompt_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "p.txt").write_bytes(saved)
    assert quern("run", "-m", TINY, "-f", tmp_path / "p.txt", "--temp", "0", "-dev", "cpu").stdout == GREETING + "\n"


def test_help_version_and_devices():
    assert "quern serve" in quern("--help").stdout
    assert re.fullmatch(r"quern \d+\.\d+\.\d+\n", quern("--version").stdout)
    assert "CPU:" in quern("--list-devices").stdout
    for command in ("run", "serve", "bench", "eval", "quantize"):
        assert quern(command, "--help").stdout.startswith(f"Usage: quern {command}")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["run"], "no model was named"),
        (["run", "-m", TINY, "--wrong"], "unknown flag --wrong"),
        (["run", "-m", TINY, "-dev", "TPU7"], "no device 'TPU7'"),
        (["run", "-m", TINY, "-c", "2000000000"], "fits"),
        (["serve", "-m", TINY, "--mirostat", "2"], "would change the results"),
        (["serve", "-m", TINY, "--port", "0", "--grammar", "root ::= a"], "rule 'a'"),
        (["quantize", TINY, TINY, "Q8_0"], "is the input too"),
        (["quantize", TINY, "out.gguf", "Q9"], "the types are"),
    ],
)
def test_mistakes_get_one_line(arguments, cause):
    assert cause in error_line(*arguments)


def test_bench_formats():
    flags = ["bench", "-m", TINY, "-p", "16,32", "-n", "4", "-d", "0,70", "-r", "2", "-fa", "1", "-b", "8192", "-o"]
    rows = json.loads(quern(*flags, "json").stdout)
    tests = [(p, n, d) for d in (0, 70) for p, n in ((16, 0), (32, 0), (0, 4))]
    assert [(r["n_prompt"], r["n_gen"], r["n_depth"]) for r in rows] == tests
    assert rows[0]["samples_ts"][0] == pytest.approx(16e9 / rows[0]["samples_ns"][0], rel=1e-3)
    assert [json.loads(line).keys() for line in quern(*flags, "jsonl").stdout.splitlines()] == [r.keys() for r in rows]
    assert [int(r["n_prompt"]) for r in csv.DictReader(quern(*flags, "csv").stdout.splitlines())] == [
        t[0] for t in tests
    ]
    assert "tg4 @ d70" in quern(*flags, "md").stdout
    assert "all kernels" in quern("bench", "-m", TINY, "-p", "0", "-n", "2", "--rows", "4", "--trace").stderr


def test_eval_measures_what_a_setting_loses():
    def divergence(*flags):
        text = ROOT / "tools/oracle.py"
        output = quern("eval", "-m", TINY, "-f", text, "-c", "128", "--chunks", "2", *flags, "--against", "-ctk", "f16")
        return float(re.search(r"mean KL: (\S+)", output.stdout)[1])

    assert divergence() == 0
    assert 0 < divergence("-ctk", "q8_0") < divergence("-ctk", "q4_0") < 0.1
