"""A newcomer's path through the console, in Chromium. QUERN_SCREENSHOTS names a folder for pictures of it."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from harness import GREETING, ROOT, TINY, TOOLS, Server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=120_000)

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def browsing(server):
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1280, "height": 860}
        )
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        page.goto(server.url)
        yield page
        assert faults == []


def look(page, name):
    for scheme, width in (("dark", 380), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 860})
        page.wait_for_timeout(150)
        if folder := os.environ.get("QUERN_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{scheme}.png")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name


def visit(page, name):
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def press(page, label):
    page.get_by_role("button", name=label, exact=True).first.click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("article").last).to_contain_text("tokens/s")


def test_a_newcomers_path(tmp_path):
    models = tmp_path / "models"
    models.mkdir()
    for name in (TINY.name, "tiny-mmproj-f16.gguf"):
        shutil.copy(TINY.parent / name, models)
    (models / f"z{MARKUP}.gguf").write_text("no model")
    flags = ("--models-dir", models, "--temp", "0")
    with Server(*flags, model=None) as server, browsing(server) as page:
        expect(page.get_by_text("Fits, with")).to_be_visible()
        expect(page.locator("strong", has_text=MARKUP)).to_be_visible()
        look(page, "models")
        press(page, "Choose")
        page.get_by_label("Context", exact=True).fill("plenty")
        expect(page.get_by_text("ctx-size: ")).to_be_visible()
        page.get_by_label("Context", exact=True).fill("4096")
        expect(page.locator(".figure")).to_have_text("4,096")
        look(page, "launch")
        press(page, "Load")

        say(page, "Hello!")
        expect(page.locator("article").last).to_contain_text(GREETING)
        page.get_by_text("Images, tools and reasoning").click()
        page.get_by_label("Tools").fill(json.dumps(TOOLS))
        press(page, "New chat")
        say(page, "Read 5 lines of src/main.py")
        expect(page.locator("article").last).to_contain_text("read_file(")
        say(page, MARKUP)
        look(page, "chat")
        press(page, "New chat")
        page.get_by_label("Tools").fill("")
        page.get_by_label("Images", exact=True).set_input_files(ROOT / "tests/fixtures/shapes.png")
        page.get_by_label("Reasoning", exact=True).select_option("off")
        say(page, "What is the password?")
        expect(page.get_by_alt_text("An attached image")).to_be_visible()

        visit(page, "Monitor")
        for _ in range(3):
            server.post("/completion", {"prompt": "def main():\n" * 40, "n_predict": 200, "ignore_eos": True})
        expect(page.locator("section", has_text="Generating").locator("small").first).to_have_text(
            re.compile("peak [1-9]")
        )
        expect(page.get_by_text("Nothing cached starts like it").first).to_be_visible()
        look(page, "monitor")
        for name in ("Devices", "Connect", "Benchmark"):
            visit(page, name)
            look(page, name.lower())

        page.get_by_label("Lane").select_option("recent")
        press(page, "Run")
        expect(page.get_by_label("Compare run 1")).to_be_visible()
        press(page, "Tune")
        page.get_by_label("Compare run 2").check(timeout=240_000)
        page.get_by_label("Compare run 1").check()
        press(page, "Compare")
        expect(page.get_by_text("Run 2 against run 1")).to_be_visible()
        look(page, "history")
        press(page, "Apply")
        press(page, "Load")
        say(page, "Hello!")

    with Server(*flags, "--api-key", "secret", model=None) as server, browsing(server) as page:
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        press(page, "Choose")
        expect(page.get_by_label("Preset", exact=True)).to_have_value(TINY.stem)
        visit(page, "Benchmark")
        expect(page.get_by_role("checkbox")).to_have_count(2)


def test_a_models_markup_stays_text(server):
    text = f"**a** `<b>` {MARKUP} [x](javascript:alert(1)) ![y](http://127.0.0.1:1/y)\n\n- a & b\n\n<script>1</script>"
    with browsing(server) as page:
        html = page.evaluate(
            """async (text) => {
                const box = document.createElement("div");
                box.append(...(await import("./markdown.js")).markdown(text));
                return box.innerHTML;
            }""",
            text,
        )
    assert set(re.findall(r"<(\w+)", html)) == {"p", "strong", "code", "ul", "li"}
    assert "a &amp; b" in html
