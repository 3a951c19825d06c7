"""One study from the page: how far it is, its verdict, and the buttons that stop and resume it."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.processes import studies
from reasonscope.processes.studies import Status
from reasonscope.store import Results, activity
from reasonscope.ui import controls, selection, shell, widgets
from reasonscope.ui.runs import has_rows, open_run
from reasonscope.views import findings
from reasonscope.views import studies as views
from reasonscope.views.markup import md

_AT_WORK = ("running", "stopping")


def show(folder: Path) -> None:
    """Shows a study, and follows it while it runs."""
    _, status = _look(folder)
    with st.container(border=True):
        every = "1s" if status.state in _AT_WORK else "5s"  # another visitor may resume it
        st.fragment(shell.plain_errors()(_follow), run_every=every)(folder, status)
        _buttons(folder, status)
        if refusal := st.session_state.pop("study-refusal", None):
            widgets.notice(refusal, "error")
    if status.state not in _AT_WORK:
        _verdicts(folder)
    file = studies.study_file(folder)
    with controls.expander("toml", "The study file") as is_open:
        if is_open and file.exists():
            st.code(file.read_text("utf-8", "replace"), "toml", wrap_lines=True)
            st.caption("The download holds it with its table and vector. Unpack that, and run:")
            st.code(shlex.join(["reasonscope", "run", f"{folder.name}/{file.name}"]), "sh")
    with controls.expander("log", "What it has printed") as is_open:
        if is_open:
            st.code(studies.log(folder) or "Nothing yet.", None, wrap_lines=True)


def link_to_running(folders: Mapping[str, Path]) -> None:
    """Shows a link to each of these studies that is running, for a reader who has come back."""
    for name, folder in folders.items():
        if activity.is_running(folder):
            label = f"{name} is running. Watch it"
            selection.link("studies", label, ":material/hourglass_top:", run=name, study=name)


def _look(folder: Path) -> tuple[Results | None, Status]:
    """A run publishes before it ends, so its results are opened again if it ends in between."""
    while True:
        running, run = activity.is_running(folder), open_run(folder)
        results = run if isinstance(run, Results) else None
        status = studies.status(folder, results)
        if status.state in _AT_WORK or not running:
            return results, status


def _follow(folder: Path, shown: Status) -> None:
    run, status = _look(folder)
    if status != shown:
        st.rerun()
    stages, now = run.stages() if run else [], activity.progress(folder)
    widgets.heading(*views.standing(folder.name, status.state, stages))
    if status.error:
        widgets.notice(status.error, "error")
    if status.state in _AT_WORK:
        share, words = views.progress(stages, now)
        st.progress(share, md(words))
    if stages and status.state != "finished":
        st.html(views.step_tags(stages, now))


def _buttons(folder: Path, status: Status) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        if status.state == "running":
            hint = None if status.stoppable else "It was resumed in a terminal, so stop it there."
            stop = partial(_act, studies.stop, folder)
            st.button("Stop", icon=":material/stop:", on_click=stop, help=hint, disabled=bool(hint))
        elif status.state not in ("stopping", "finished"):
            resume = partial(_act, studies.resume, folder)
            st.button("Resume", icon=":material/play_arrow:", on_click=resume, type="primary")
        if status.state not in _AT_WORK:
            with st.popover("Delete", icon=":material/delete:", type="tertiary"):
                st.markdown(md(f"This deletes {folder.name} for good, with all its results."))
                if st.button("Delete it", type="primary"):
                    studies.delete(folder)
                    selection.go("studies", run=None)
        if st.button("Change and run again", icon=":material/edit:", type="tertiary"):
            selection.go("studies", **studies.reopen(folder))
        make = partial(studies.bundle, folder)
        widgets.download("Download the study", make, f"{folder.name}.zip", "application/zip")


def _act(action: Callable[[Path], None], folder: Path) -> None:
    """A button's callback runs before the page, so its refusal is kept for the page to show."""
    try:
        action(folder)
    except UserError as error:
        st.session_state["study-refusal"] = str(error)


def _verdicts(folder: Path) -> None:
    run = open_run(folder)
    if isinstance(run, UserError):
        raise run
    if not run or not (run.state() == "finished" or has_rows(run, "verdicts")):
        return
    with st.container(border=True):
        for finding in (found := findings.verdicts(run)):
            widgets.heading(finding.title)
            widgets.points(filter(None, [finding.headline, finding.reach, *finding.caveats]))
        if not found:
            widgets.heading("There is no verdict")
            widgets.points(findings.notes(run))
        selection.link("overview", "See the evidence", ":material/summarize:", run=folder.name)
