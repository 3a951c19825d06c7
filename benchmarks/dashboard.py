"""The dashboard at a million generations: page and filter times in Chromium, and peak memory.

    python benchmarks/dashboard.py [RUN_FOLDER] [--keep FOLDER]

The file is a real run (by default the bundled example) whose items are copied until it holds a
million replies, each with 128 tokens and about 600 characters of shuffled words. Its
scores and readouts grow with them. Its heads are copied until a grid has about as many as
Llama-3.1-8B's.
"""

import argparse
import math
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from reasonscope import store
from reasonscope.processes import launch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import browser

REPLIES = 1_000_000
HEADS = 576
REPEATS = 3

# Milliseconds from a click to the first frame in which the script has ended and all is drawn.
STOPWATCH = """busy => {
    const app = document.querySelector('[data-testid=stApp]')
    let begun
    for (const event of ['pointerup', 'keydown'])
        addEventListener(event, () => { begun = performance.now(); window.took = null }, true)
    const stop = () => requestAnimationFrame(() => {
        if (document.querySelector(busy)) stop()
        else window.took = performance.now() - begun
    })
    new MutationObserver(() => {
        if (app.dataset.testScriptState === 'notRunning' && window.took === null) stop()
    }).observe(app, {attributeFilter: ['data-test-script-state']})
}"""


def build(source: Path, folder: Path) -> None:
    path = Path(shutil.copy(store.locate(source), folder / store.FILE))
    with store.connect(path) as con:
        copies = math.ceil(REPLIES / con.execute("SELECT count(*) FROM replies").fetchall()[0][0])
        con.execute(
            f"""CREATE TEMP TABLE copies AS FROM range(1, {copies}) t(copy);
            CREATE TEMP MACRO copy_of(id, copy) AS (hash(id, copy) >> 1)::BIGINT;
            CREATE TEMP TABLE filler AS
                SELECT n, string_agg(word, ' ' ORDER BY hash(n, i)) AS words,
                    list((hash(i, n) % 50000)::INTEGER) AS ids
                FROM range(20000) a(n), range(128) b(i), (
                    SELECT list(DISTINCT w) AS vocabulary
                    FROM (SELECT unnest(regexp_extract_all(prompt, '\\w+')) AS w FROM items)
                ), (SELECT vocabulary[1 + (hash(n, i) % len(vocabulary))::INTEGER] AS word)
                GROUP BY n;
            INSERT INTO items SELECT items.* REPLACE (
                item_id || '-' || copy AS item_id, position + copy * 100000 AS position
            ) FROM items, copies ORDER BY task, copy;
            UPDATE verdicts SET items = items * {copies};
            CREATE TEMP TABLE originals AS
                SELECT reply_id, task, split, variant, arm FROM replies"""
        )
        [(width, layers)] = con.execute(
            "SELECT max(head) + 1, count(DISTINCT layer) FROM head_grids"
        ).fetchall()
        for table in ("head_grids", "preference_grids", "head_effects"):
            con.execute(
                f"""INSERT INTO {table} SELECT {table}.* REPLACE (head + copy * $1 AS head)
                FROM {table}, range(1, $2) t(copy)""",
                [width, math.ceil(HEADS / (width * layers))],
            )
        # In the order of a real file: by task and split, a few dozen items' arms at a time.
        for task, split in con.execute("SELECT DISTINCT task, split FROM replies").fetchall():
            con.execute(
                """INSERT INTO replies SELECT r.* REPLACE (
                    copy_of(reply_id, copy) AS reply_id, item_id || '-' || copy AS item_id,
                    text || ' ' || words || ' ' || copy AS text, ids AS tokens
                ) FROM replies r, copies, filler
                WHERE task = ? AND split = ? AND n = hash(reply_id, copy) % 20000
                ORDER BY variant, copy, arm""",
                [task, split],
            )
            for table in ("scores", "readouts", "other_scores"):
                con.execute(
                    f"""INSERT INTO {table}
                    SELECT t.* REPLACE (copy_of(reply_id, copy) AS reply_id)
                    FROM {table} t JOIN originals USING (reply_id), copies
                    WHERE task = ? AND split = ? ORDER BY variant, copy, arm""",
                    [task, split],
                )


def cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def actions(page: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each click to time, with the page made ready for it. No filter's choice comes twice."""

    def choices(where: str, label: str) -> Iterator[tuple[str, Callable[[], object]]]:
        seen = {(box := page.get_by_role("combobox", name=label)).input_value()}
        for _ in range(REPEATS):
            box.scroll_into_view_if_needed()
            browser.settle(page)  # scrolling closes the list
            box.click()
            page.get_by_role("option").first.wait_for()
            new = [
                text for text in page.get_by_role("option").all_inner_texts() if text not in seen
            ]
            if not new:
                page.keyboard.press("Escape")
                return
            seen.add(new[0])
            yield (
                f"{where}: {label.lower()}",
                page.get_by_role("option", name=new[0], exact=True).click,
            )

    menu = browser.menu(page)
    for name in browser.listed_pages() * REPEATS:
        yield name.capitalize(), menu.get_by_role("link", name=name.capitalize()).click
    browser.open_from_menu(page, "examples")
    yield from choices("Examples", "Task")
    yield from choices("Examples", "Strength")
    for outcome in ("Fixed", "Broken", "Truncated", "All"):
        yield "Examples: outcome", page.get_by_role("radio", name=outcome).click
    for words in ("is a", "the", "no such words"):
        page.get_by_role("textbox", name="Search").fill(words)
        yield "Examples: search", lambda: page.keyboard.press("Enter")
    browser.choose(browser.open_from_menu(page, "strength"), "Task", "deductive")
    yield from choices("Strength", "Task")
    for where, labels in {
        "Heads": ("Head", "Vector", "Task"),
        "Features": ("Feature", "Task"),
    }.items():
        browser.choose(browser.open_from_menu(page, where.lower()), "Task", "deductive")
        for label in labels:
            yield from choices(where, label)


def peak_mb(process: psutil.Process) -> float:
    """The most that it has ever had resident."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def measure(folder: Path) -> None:
    with browser.open_chromium() as chromium, browser.serve(chromium, [folder]) as dashboard:
        server = psutil.Process(dashboard.process.pid)
        start = time.perf_counter()
        page = dashboard.visit("studies")
        seconds = time.perf_counter() - start - browser.SETTLED_MS / 1000
        print(f"First visit, by a new browser as the server's port opens: {seconds:.1f} s")
        page.evaluate(STOPWATCH, browser.BUSY)
        renderers = [p for p in psutil.Process().children(recursive=True) if p != server]
        times: dict[str, list[tuple[float, ...]]] = {}
        for name, act in actions(page):
            before = cpu_seconds(server), cpu_seconds(*renderers)
            act()
            page.wait_for_function("window.took", polling=50)
            used = cpu_seconds(server) - before[0], cpu_seconds(*renderers) - before[1]
            took = browser.settle(page).evaluate("window.took")
            times.setdefault(name, []).append((took, *(1000 * seconds for seconds in used)))
        browsing = peak_mb(server)
        browser.open_from_menu(page, "vectors")
        for kind in ("SVG", "CSV", "LaTeX") * REPEATS:
            with page.expect_download():
                page.get_by_role("button", name=kind).first.click()
        downloading = peak_mb(server)

    print("| Milliseconds | First | Median | Slowest | Median server CPU | Median browser CPU |")
    print("|---" * 6 + "|")
    for name, trials in times.items():
        wall, *cpu = zip(*trials, strict=True)
        figures = wall[0], statistics.median(wall), max(wall), *map(statistics.median, cpu)
        print(f"| {name} |", " | ".join(f"{figure:.0f}" for figure in figures), "|")
    print(f"Peak memory: {browsing:.0f} MB; {downloading:.0f} MB with downloads")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, default=launch.EXAMPLE)
    parser.add_argument("--keep", type=Path, help="build the large file here, or reuse it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if not store.stamp(folder):
            folder.mkdir(exist_ok=True)
            build(options.run, folder)
        with store.Results(folder) as results:
            count, size = results.value("SELECT count(*) FROM replies"), results.path.stat().st_size
        print(f"{count:,} generations in {size / 1e6:,.0f} MB")
        measure(folder)


if __name__ == "__main__":
    main()
