"""The packages, away from the checkout."""

import os
import platform
import shutil
import signal
import subprocess
import zipfile

import pytest
from harness import BUILD, GREETING, ROOT, TINY, TOOLS, quern, user
from hip_stand_in import SHORT_RUN, StandIn
from PIL import Image
from serving import Server

pytestmark = pytest.mark.release

ZIPS = list(ROOT.glob("build-windows/quern-*.zip"))
needs_wine = pytest.mark.skipif(not ZIPS or not shutil.which("wine"), reason="there is no zip for Windows, or no Wine")


def expect_service(server):
    request = {"messages": [user("Hello!")], "temperature": 0}
    assert server.post("/v1/chat/completions", request)["choices"][0]["message"]["content"] == GREETING
    assert b"<title>Quern</title>" in server.open("/").read()


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="there is no dpkg-dev")
def test_the_debian_package_serves_a_model(tmp_path):
    subprocess.run(
        ["cpack", "-G", "DEB", "-B", tmp_path, "-D", "CPACK_DEBIAN_COMPRESSION_TYPE=zstd"], cwd=BUILD, check=True
    )
    package = next(tmp_path.glob("quern_*.deb"))
    assert "libcurl" in subprocess.check_output(["dpkg", "-f", package, "Depends"], text=True)
    subprocess.run(["dpkg", "-x", package, tmp_path], check=True)
    program = tmp_path / "usr/bin/quern"
    with Server(program, ["-m", str(TINY), "-dev", "CPU", "-c", "512"]) as server:
        expect_service(server)
    assert subprocess.check_output([program, "devices"]).count(b"not built") == subprocess.check_output(
        [BUILD / "quern", "devices"]
    ).count(b"not built")
    script = f". {tmp_path}/usr/share/bash-completion/completions/quern; "
    script += "COMP_WORDS=(quern serve --ctx-s); COMP_CWORD=2; _quern; echo $COMPREPLY"
    assert (
        subprocess.check_output(["bash", "-c", script], env={"PATH": f"{program.parent}:{os.environ['PATH']}"})
        == b"--ctx-size\n"
    )


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="there is no qemu")
def test_an_installation_answers_on_a_cpu_without_avx_512(tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True)
    flags = ["-m", TINY, "-dev", "CPU", "-c", "256", "--temp", "0", "-p", "Hello!"]
    command = ["qemu-x86_64", "-cpu", "Haswell", tmp_path / "bin/quern", "run", *flags]
    assert subprocess.check_output(command, text=True) == GREETING + "\n"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """The zip's, unpacked, with Wine set up to run it."""
    folder = tmp_path / "Größe 模型 🙂"
    zipfile.ZipFile(ZIPS[0]).extractall(folder)
    variables = {
        "WINEPREFIX": str(tmp_path / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",
        "LC_ALL": "C.UTF-8",
    }
    for name, value in {**variables, "XDG_CONFIG_HOME": f"Z:{folder}", "XDG_CACHE_HOME": f"Z:{folder}"}.items():
        monkeypatch.setenv(name, value)
    return next(folder.glob("*/quern.exe"))


@needs_wine
def test_the_zip_runs_under_wine(program):
    folder = program.parents[1]
    assert "Daniel Stenberg" in (program.parent / "licences/libcurl/COPYING").read_text()
    assert (program.parent / "licences/libutf8proc.txt").exists()
    model = "Z:" + str(shutil.copy(TINY, folder / "modèle 小.gguf"))

    def run(*arguments):
        return subprocess.check_output(["wine", program, *arguments], text=True, timeout=300)

    flags = ["-m", model, "-dev", "CPU", "-c", "1024", "--temp", "0"]
    for kernels in ("best", "portable"):
        assert run("run", *flags, "--kernels", kernels, "-p", "Hello!") == GREETING + "\n"
    assert "not built" not in next(line for line in run("devices").splitlines() if "Vulkan" in line)
    assert "8 out" in run("bench", "--lane", "100+8", "-r", "1", *flags)
    shown = ["--mmproj", f"Z:{TINY.with_name('tiny-mmproj-f16.gguf')}", "-p", "What is the password?", "-n", "8"]
    native = ["run", "-m", TINY, *flags[2:], *shown[2:], "--image"]
    for kind in ("png", "jpg", "webp"):
        picture = folder / f"Bild ä.{kind}"
        Image.open(TINY.with_name("shapes.png")).convert("RGB").save(picture)
        assert run("run", *flags, *shown, "--image", f"Z:{picture}") == quern(*native, picture).stdout != ""
        picture.write_bytes(picture.read_bytes()[:700])
        refused = subprocess.run(
            ["wine", program, "run", *flags, *shown, "--image", f"Z:{picture}"], capture_output=True
        )
        assert b"damaged" in refused.stderr
    request = {
        "messages": [{"role": "system", "content": "Be brief. " * 40}, user("Read 5 lines of src/main.py")],
        "tools": TOOLS,
    }
    for restarted in (False, True):
        with Server(program, flags, ["wine"]) as server:
            expect_service(server)
            reply = server.post("/v1/chat/completions", request)
            assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "read_file"
            assert (reply["timings"]["cache_n"] > 100) == restarted
            assert (
                list(server.events("/v1/messages", {"messages": [user("Hello!")], "max_tokens": 99}))[-1]["type"]
                == "message_stop"
            )
            assert "modèle 小.gguf" in [model["name"] for model in server.post("/api/models", {})["models"]]
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(timeout=60) == 0


@needs_wine
def test_the_zip_s_hip_plug_in_needs_only_the_driver_s_runtime(program, tmp_path):
    card = StandIn(["wine", program], tmp_path, "gfx1201")
    assert "AMD's graphics driver" in card.quern("--list-devices").stdout
    source = ROOT / "tests/hip_stand_in/runtime.cpp"
    compiler = ["x86_64-w64-mingw32-g++-posix", "-std=c++20", "-shared", "-static"]
    subprocess.run([*compiler, source, "-o", program.with_name("amdhip64_7.dll")], check=True)
    assert "HIP0: Stand-in Radeon" in card.quern("--list-devices").stdout
    result = card.quern(*SHORT_RUN, "-m", f"Z:{TINY}")
    assert result.returncode == 0, result.stderr
    assert len(card.graphs()) >= 8
    assert card.kernels() > sum(card.graphs())
