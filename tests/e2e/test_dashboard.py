"""The dashboard in a real browser, served by a process that cannot import torch."""

import csv
import io
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit
from xml.etree import ElementTree

import duckdb
import pytest
from browser import free_port, listed_pages, menu, open_window, query, run_pages, settle
from playwright.sync_api import expect

from reasonscope import store

# No quotes or backslashes, so that it can stand inside the run's JSON too.
HOSTILE = "![a](/leak)<img src=/leak onerror=alert(1)><script>alert(1)</script>$x^2$ [b](/leak)"
FREE_TEXT = {"text", "prompt", "message", "model", "source", "hardware", "command", "reply"}


def download(within, kind):
    button = within.get_by_role("button", name=kind).first
    with button.page.expect_download() as started:
        button.click()
    return started.value.path().read_text("utf-8-sig")


@pytest.fixture(scope="module")
def hostile_run(study_run, tmp_path_factory):
    """The tiny run, with a script, an image, a link and a formula in its names and texts."""
    folder = tmp_path_factory.mktemp("hostile")
    shutil.copy(study_run / store.FILE, folder)
    with duckdb.connect(folder / store.FILE) as con:
        columns = con.execute(
            """SELECT table_name, column_name, data_type FROM duckdb_columns()
            SEMI JOIN duckdb_tables() USING (table_oid)
            WHERE data_type IN ('VARCHAR', 'VARCHAR[]') AND column_name <> 'study'"""
        ).fetchall()
        for table, column, kind in columns:
            if kind == "VARCHAR":
                value = (
                    f"""regexp_replace("{column}", '(deductive|\\btone\\b)', '\\1 ' || $1, 'g')"""
                )
                value += " || $1" * (column in FREE_TEXT)
            elif column in {"explanations", "pieces", "tokens", "promoted"}:
                value = f'[piece || $1 for piece in "{column}"]'
            else:
                continue
            con.execute(f'UPDATE "{table}" SET "{column}" = {value}', [HOSTILE])
    return folder


@pytest.fixture(scope="module")
def window(chromium):
    with open_window(chromium) as page:
        yield page


@pytest.fixture(scope="module")
def port():
    """One address for every server, so that the window keeps Streamlit's compiled scripts."""
    return free_port()


@pytest.fixture
def visit(dashboard, window, port):
    def start(path, folder, **options):
        server = dashboard([folder], port=port, **options)
        return server, server.visit(path, page=window)

    yield start
    window.goto("about:blank")  # or it would reconnect to the next server, and warm it up


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == "examples" else pytest.mark.slow) for x in run_pages()],
)
def test_a_deep_link_to_a_fresh_server_shows_hostile_text_as_text(visit, hostile_run, name):
    server, page = visit(name, hostile_run)
    expect(page.get_by_role("heading", level=1)).to_have_text(name.capitalize())
    assert [
        link.split()[-1].lower() for link in menu(page).get_by_role("link").all_inner_texts()
    ] == (listed_pages())
    if name == "overview":
        page.get_by_text("Evidence", exact=True).first.click()
        settle(page).get_by_text("What the other analyses found").click()
        settle(page).get_by_role("tab", name="Phrases").click()
        expect(page.get_by_role("tabpanel").get_by_text("onerror").first).to_be_visible()
        settle(page).get_by_text("How this run was made").click()
        expect(page.get_by_text("stages are done")).to_be_visible()
        expect(page.get_by_role("link", name="Read the replies")).to_be_visible()
    settle(page)
    assert HOSTILE in page.get_by_test_id("stApp").inner_text().replace("\u2060", "")
    alerts = " ".join(page.get_by_test_id("stAlert").all_inner_texts())
    assert not re.search("stage|damaged", alerts)  # so the page is full
    live = "#root script:not(.st-key-menu *), .katex, [onerror], img[src='/leak'], a[href='/leak']"
    assert page.locator(live).count() == 0
    for view in page.get_by_role("radiogroup", name="Show").get_by_role("radio").all()[1:]:
        view.click()
        expect(view).to_be_checked()
        assert settle(page).locator(live).count() == 0
    assert ("view" in query(page)) == (name in ("heads", "behaviour"))
    assert [url for url in server.requests if not url.startswith(server.url)] == []
    assert [url for url in server.requests if "leak" in urlsplit(url).path] == []


@pytest.mark.slow
def test_a_figure_downloads(visit, study_run, results):
    _, page = visit("strength?task=deductive&vector=deductive&open-figures=1", study_run)
    page.get_by_test_id("stVegaLiteChart").first.hover()
    expect(page.get_by_role("button", name="Fullscreen").first).to_be_visible()
    assert not page.get_by_role("button", name="Show data").count()
    assert ElementTree.fromstring(download(page, "SVG")).tag.endswith("svg")
    rows = csv.DictReader(io.StringIO(download(page, "CSV")))
    row = next(r for r in rows if (r["Vector"], r["Strength"]) == ("deductive", "-0.5"))
    assert float(row["Accuracy"]) == pytest.approx(
        results.value(
            """SELECT avg(score) FROM generations WHERE task = 'deductive' AND arm = 'deductive'
            AND strength = -0.5 AND split = 'test' AND sample = 0 AND variant = 'weak'"""
        )
    )
    assert r"\begin{tabular}" in download(page, "LaTeX")


def test_a_copied_file_opens_without_torch_and_downloads_formulas_as_text(visit, altered, tmp_path):
    formula = r"=HYPERLINK(1) $x$ \input{a}"
    folder = altered("run", f"UPDATE probes SET vector = '{formula}'")
    _, page = visit("vectors", (folder / store.FILE).rename(tmp_path / "from the gpu.duckdb"))
    expect(page.get_by_role("cell", name=formula).first).to_be_visible()
    probes = page.locator(".st-key-probes-csv, .st-key-probes-tex")
    assert next(csv.DictReader(io.StringIO(download(probes, "CSV"))))["Vector"] == "'" + formula
    assert r"$\backslash$input$\{$a$\}$" in download(probes, "LaTeX")


@pytest.mark.slow
def test_on_a_desktop_a_first_start_opens_the_browser_and_asks_nothing(tmp_path):
    port = free_port()
    for name in ("xdg-open", "open"):  # Linux, macOS
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/url\nkill $PPID\n')
        (tmp_path / name).chmod(0o755)
    desktop = {"DISPLAY": ":99", "HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        [sys.executable, "-m", "reasonscope", "dashboard", "--port", str(port)],
        cwd=tmp_path,
        env=os.environ | desktop,
        input="",
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (tmp_path / "url").read_text().strip() == f"http://127.0.0.1:{port}"
    assert not re.search("mail|skills", done.stdout + done.stderr)


@pytest.mark.slow
def test_behind_a_token_a_download_has_no_address(visit, study_run):
    served, page = visit("vectors", study_run, env={"REASONSCOPE_TOKEN": "sésame"})
    page.get_by_role("textbox", name="Token").fill("sésame")
    page.get_by_role("button", name="Open the dashboard").click()
    button = page.get_by_role("button", name="CSV").first
    expect(button).to_be_visible()
    for _ in range(2):
        settle(page)
        with page.expect_download() as started:
            button.click()
        file = started.value
        assert file.url.startswith("blob:") and file.suggested_filename.endswith(".csv")
        assert "deductive" in file.path().read_text("utf-8")
    assert not [url for url in served.requests if url.startswith(f"{served.url}/media/")]


@pytest.mark.slow
def test_a_token_guards_the_page_which_then_fills_in_by_itself(visit, study_run, tmp_path):
    folder = tmp_path / "secret-study"
    _, page = visit(f"vectors?run={folder.name}", folder, env={"REASONSCOPE_TOKEN": "sésame"})
    for token, shown in [("wrong", "That is not"), ("sésame", "has published nothing yet")]:
        assert folder.name not in page.get_by_test_id("stApp").inner_text()
        page.get_by_role("textbox", name="Token").fill(token)
        page.get_by_role("button", name="Open the dashboard").click()
        expect(page.get_by_text(shown)).to_be_visible()
    folder.mkdir()
    shutil.copy(study_run / store.FILE, folder / "draft")
    (folder / "draft").rename(folder / store.FILE)
    expect(page.get_by_role("heading", name="Held-out accuracy is")).to_be_visible()
