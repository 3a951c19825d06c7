"""A study from upload to verdict, in a real browser and real processes, behind a token."""

import os
import re
import signal
import subprocess
import time
import zipfile
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from browser import Dashboard, _wait_for, choose, free_port, open_window, settle
from playwright.sync_api import expect

from reasonscope.processes import launch, watching
from reasonscope.store import Results, activity

TOKEN = "a long secret"
TABLES = ("items", "vectors", "replies", "readouts", "effects", "verdicts")


@contextmanager
def signed_in(window, home, run, address):
    """A dashboard that is given one run, and that ends as Ctrl-C in its terminal would end it."""
    port = free_port()
    argv, environment = launch.dashboard_command(
        [run], f"http://127.0.0.1:{free_port()}", "127.0.0.1", port
    )
    environment |= {"REASONSCOPE_TOKEN": TOKEN, "PYTHONPATH": str(launch.APP.parent)}
    argv.append("--server.headless=true")
    with subprocess.Popen(argv, env=environment, cwd=home, process_group=0) as process:
        try:
            _wait_for(port, process)
            server = Dashboard(f"http://127.0.0.1:{port}", process, None, None)
            server.visit(address, page=window).get_by_label("Token", exact=True).fill(TOKEN)
            click(window, "Open the dashboard")
            yield server
        finally:
            window.goto("about:blank")
            os.killpg(process.pid, signal.SIGINT)


def click(page, name):
    page.get_by_role("button", name=name).click()


def see(page, text):
    expect(page.get_by_text(re.compile(text)).first).to_be_visible()


def until(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.mark.slow
def test_a_study_goes_from_an_upload_to_the_verdict_that_the_command_line_gives(
    chromium, study_run, command, tmp_path
):
    (home := tmp_path / "server").mkdir()
    folder = home / "runs/parity"
    rows = [f"Is {n} even?;{['Yes', 'No'][n % 2]}" for n in range(20)]
    (table := tmp_path / "parity.csv").write_text("\n".join(["Question;Label", *rows]))
    np.save(vector := tmp_path / "push.npy", np.random.default_rng(0).normal(size=48))

    def child():
        """The study's process, which is held still so that it cannot finish before the test."""
        with suppress(psutil.Error):
            for each in psutil.Process(server.process.pid).children():
                if "--watched" in each.cmdline():
                    each.suspend()
                    return each

    with open_window(chromium) as page:
        with signed_in(page, home, study_run, "studies") as server:
            page.locator("input[type=file]").set_input_files(table)
            see(page, "It has 20 rows")
            settle(page).get_by_role("combobox", name="Vector").scroll_into_view_if_needed()
            choose(settle(page), "Vector", "Upload one")  # its list would close on a scroll
            page.locator("input[type=file]").set_input_files(vector)
            click(page, "Check the study")
            see(page, "push.npy does not say which layer")
            page.get_by_role("textbox", name="Layers").fill("1")
            page.keyboard.press("Enter")
            expect(page).to_have_url(re.compile("layers=1"))
            click(settle(page), "Check the study")
            see(page, r"user: Is \d+ even\?\nAnswer Yes or No\.")
            see(page, "The study is valid")
            assert not folder.exists()

            click(page, "Start")
            first = until(child)
            see(page, "parity is running")
            click(page, "Stop")
            see(page, "parity is stopping")
            first.resume()
            see(page, "parity is stopped")

            click(page, "Resume")
            second = until(child)
            see(page, "parity is running")
            second.kill()
            see(page, "parity was interrupted")

            (folder / "inputs/push.npy").rename(away := tmp_path / "away")
            click(page, "Resume")
            see(page, "parity has failed")
            see(page, "There is no vector file")
            away.rename(folder / "inputs/push.npy")

            with page.expect_download() as download:
                click(page, "Download the study")
            assert download.value.url.startswith("blob:")  # it has no address on the server
            zipfile.ZipFile(download.value.path()).extractall(tmp_path)
            click(page, "Resume")
            until(lambda: not (folder / watching.ERROR).exists() and activity.is_running(folder))
            maps = psutil.Process(server.process.pid).memory_maps()
            assert not any("libtorch" in each.path for each in maps)
        until(lambda: not activity.is_running(folder))

        assert command("run", "parity/parity.toml")[0] == 0
        with Results(folder) as ours, Results("runs/parity") as theirs:
            [verdict] = ours.column("SELECT verdict FROM verdicts")
            for name in TABLES:
                made, again = (run.rows(f"FROM {name} ORDER BY ALL") for run in (ours, theirs))
                assert made and len(made) == len(again), name
                for row, same in zip(made, again, strict=True):
                    assert row == {key: _about(value) for key, value in same.items()}, name

        with signed_in(page, home, study_run, "studies?study=parity"):
            see(page, f"push on parity: {verdict}")
            page.get_by_role("link", name="See the evidence").click()
            expect(page.get_by_role("combobox", name="Run")).to_have_value("parity")


def _about(value):
    """Another batch rounds differently."""
    numbers = value if isinstance(value, list) else [value]
    rounded = all(isinstance(each, float) for each in numbers)
    return pytest.approx(value, abs=1e-3, nan_ok=True) if rounded else value
