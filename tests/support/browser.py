"""A real dashboard process and a real Chromium.

    def test_something(dashboard):
        page = dashboard([run_folder]).visit("strength?task=deductive")
        page.get_by_role("button", name="CSV").click()
        settle(page)

For screenshots, light and dark: python tests/support/browser.py RUN_FOLDER OUT_FOLDER [PAGE...]
"""

import ast
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import duckdb
import pytest
from playwright.sync_api import expect, sync_playwright

from reasonscope import store
from reasonscope.processes import launch

TIMEOUT_MS = 90_000
SETTLED_MS = 350  # a page that is idle for so long will not run again by itself
LAPTOP = {"width": 1366, "height": 800}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
BUSY = "[data-testid$=Skeleton], [data-stale=true], .stVegaLiteChart:empty"
# Browsing must work on a machine that has only the results file.
HEAVY = ("torch", "transformers", "sae_lens", "transformer_lens")

expect.set_options(timeout=TIMEOUT_MS)


def listed_pages():
    """The pages that app.py puts in the menu."""
    tree = ast.parse(launch.APP.read_text())
    groups = next(ast.literal_eval(n.value) for n in tree.body if isinstance(n, ast.Assign))
    return [name for pages in groups.values() for name in pages]


def run_pages():
    """Those of them that show a run."""
    return [name for name in listed_pages() if name != "studies"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def settle(page):
    """Waits until the page's script has ended and is drawn. Fails if it shows an exception."""
    page.wait_for_function(
        """([busy, wait]) => {
            const state = document.querySelector('[data-testid=stApp]')?.dataset.testScriptState
            const idle = state === 'notRunning' && document.querySelector('h1, .stException')
                && !document.querySelector(busy)
            window.idleSince = idle ? window.idleSince || performance.now() : 0
            const done = idle && performance.now() - window.idleSince > wait
            if (done) window.idleSince = 0
            return done
        }""",
        arg=[BUSY, SETTLED_MS],
        polling=50,
    )
    assert page.get_by_test_id("stException").all_inner_texts() == []
    return page


def choose(page, label, option):
    """Picks an option of a select box."""
    box = page.get_by_role("combobox", name=label)
    box.click()
    box.fill(option)  # a long list has only its visible options in the page
    page.get_by_role("option", name=option, exact=True).click()
    return settle(page)


def query(page):
    """The selections in the page's URL."""
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


@contextmanager
def one_step(page):
    """Waits until what is done inside has changed the URL, and the page is drawn."""
    before = page.evaluate("location.href")
    yield
    page.wait_for_function("before => location.href !== before", arg=before)
    settle(page)


def menu(page):
    return page.locator(".st-key-menu")


def open_from_menu(page, name):
    menu(page).get_by_role("link", name=name.capitalize()).click()
    expect(page).to_have_title(f"{name.capitalize()} · Reasonscope")
    return settle(page)


def screenshot(page, path):
    """The whole page at laptop width. Streamlit scrolls inside the window, so the window grows."""
    height = page.get_by_test_id("stMain").evaluate("main => main.scrollHeight")
    page.set_viewport_size(LAPTOP | {"height": min(height, 6000)})
    settle(page).screenshot(path=path)
    page.set_viewport_size(LAPTOP)


class Dashboard:
    """A running server. `requests` lists every URL that its pages asked for."""

    def __init__(self, url, process, browser, stack):
        self.url, self.process, self.requests = url, process, []
        self._browser, self._stack = browser, stack

    def visit(self, path="", theme="light", page=None):
        """Opens a page, such as "examples?task=tone", and waits for it.

        Reusing a window as `page` takes under half the time of opening a new one.
        """
        page = page or self._stack.enter_context(open_window(self._browser, theme))
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(f"{self.url}/{path.removeprefix('overview')}")
        return settle(page)


@contextmanager
def open_window(browser, theme="light"):
    with browser.new_context(viewport=LAPTOP, color_scheme=theme, reduced_motion="reduce") as tabs:
        tabs.set_default_timeout(TIMEOUT_MS)
        yield tabs.new_page()


@contextmanager
def serve(browser, folders, backend=None, env=None, port=None):
    """Starts a dashboard that cannot import torch, and whose clients reach only loopback."""
    port, nowhere = port or free_port(), f"http://127.0.0.1:{free_port()}"
    argv, environment = launch.dashboard_command(folders, backend or nowhere, "127.0.0.1", port)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in HEAVY:
            (scratch / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
        environment |= {
            "PYTHONPATH": os.pathsep.join([str(scratch), str(launch.EXAMPLE.parents[1])]),
            "REASONSCOPE_CACHE": str(scratch / "cache"),
            "REASONSCOPE_NEURONPEDIA_URL": nowhere,
            **(env or {}),
        }
        argv.append("--server.headless=true")
        process = stack.enter_context(subprocess.Popen(argv, env=environment, cwd=scratch))
        stack.callback(process.kill)
        _wait_for(port, process)
        yield Dashboard(f"http://127.0.0.1:{port}", process, browser, stack)


@contextmanager
def open_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "The browser tests need Chromium on PATH (apt-get install chromium)."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def chromium():
    # Playwright holds the thread's event loop, so it must not outlive the module that uses it.
    with open_chromium() as browser:
        yield browser


@pytest.fixture
def dashboard(chromium):
    """`dashboard(folders, backend=None, env=None)` starts a server that ends with the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(serve(chromium, *args, **options))


@pytest.fixture
def show(monkeypatch, tmp_path):
    """`show(page, folders, **query)` runs a page without a browser."""
    from streamlit.testing.v1 import AppTest

    monkeypatch.setattr(launch, "EXAMPLE", tmp_path / "no-example")
    # Each AppTest would search every installed package for components, and the pages use none.
    manager = "streamlit.testing.v1.app_test.BidiComponentManager"
    monkeypatch.setattr(f"{manager}.discover_and_register_components", lambda *_, **__: None)

    def run(page, folders, /, **query):
        monkeypatch.setenv("REASONSCOPE_RUNS", os.pathsep.join(map(str, folders)))
        app = AppTest.from_file(str(launch.APP), default_timeout=120)
        app.query_params.update(query)
        app.switch_page(f"pages/{page}.py").run()
        assert not app.exception
        return app

    return run


@pytest.fixture
def altered(study_run, tmp_path):
    """`altered(name, sql)` is the folder of a changed copy of the tiny run."""

    def make(name, sql=""):
        (tmp_path / name).mkdir(parents=True)
        with duckdb.connect(shutil.copy(study_run / store.FILE, tmp_path / name)) as con:
            con.execute(sql)
        return tmp_path / name

    return make


def plain(elements):
    """The text of elements that `show` found, without its Markdown escapes."""
    return " ".join(element.value for element in elements).replace("\\", "").replace("\u2060", "")


def links(app):
    """The address of the first link with each label, on a page that `show` ran."""
    found = [link.proto for link in reversed(app.main.get("page_link"))]
    return {link.label.replace("\\", ""): f"{link.page}?{link.query_string}" for link in found}


def _wait_for(port, process):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError("The dashboard did not start.")


if __name__ == "__main__":
    run, out, *paths = sys.argv[1:]
    with open_chromium() as opened, serve(opened, [Path(run).resolve()]) as server:
        for scheme in ("light", "dark"):
            window = None
            for address in paths or listed_pages():
                window = server.visit(address, scheme, window)
                name = re.sub(r"\W+", "-", address)
                screenshot(window, Path(out) / f"{name}-{scheme}.png")
            window.close()
