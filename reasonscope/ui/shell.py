"""What every page starts with: the token, the choice of run, and what to know about that run."""

import hmac
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from reasonscope import store
from reasonscope.errors import UserError
from reasonscope.processes import launch, listening
from reasonscope.store import Results
from reasonscope.ui import selection, terms, widgets
from reasonscope.ui.runs import EXAMPLE, has_rows, offered_runs, open_run, progress
from reasonscope.ui.selection import choose, select, selected
from reasonscope.views import markup
from reasonscope.views.markup import md

_MARK = f"""<g fill="none" stroke-width="3" stroke-linecap="round" stroke-linejoin="round">
<circle cx="16" cy="16" r="14" stroke="{markup.BLUE}"/>
<path d="M10.5 21.5l11-11m-8 0h8v8" stroke="{markup.ORANGE}"/></g>"""
_NAME = f"""<text x="41" y="24" font-family="sans-serif" font-size="22" font-weight="bold"
textLength="148" fill="{markup.BLUE}">Reasonscope</text>"""
_SVG = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} 32" width="{0}">{1}</svg>'


def brand() -> None:
    """Sets the icon and logo. app.py calls it before the menu, and so marks the run as its own.

    Without our icon, the browser would fetch one from Google.
    """
    icon = _SVG.format(32, _MARK)
    st.set_page_config(page_icon=icon, layout="wide", initial_sidebar_state=250)
    st.logo(_SVG.format(192, _MARK + _NAME), icon_image=icon)
    st.session_state["through-menu"] = True


def start(title: str, purpose: str) -> Results:
    """Heads a page, and returns the chosen run. Without one, it says why and ends the page."""
    run = _start(title, purpose)
    if isinstance(run, str):
        widgets.notice(run)
    if not isinstance(run, Results):
        st.stop()
    return run


def start_without_run(title: str, purpose: str) -> Results | None:
    """As `start`, for a page that is of use with no run at all. It then returns None."""
    run = _start(title, purpose)
    return run if isinstance(run, Results) else None


def require(run: Results, table: str, stage: str | None = None, stop: bool = True) -> bool:
    """Whether a table has rows. If not, says what makes them and, with `stop`, ends the page.

    `stage` is the stage that fills the table, where their names differ.
    """
    if has_rows(run, table):
        return True
    stage = stage or table
    finished = f"The {stage} stage found nothing to show here. Overview has this run's notes."
    widgets.notice(run.missing(stage) or finished)
    if stop:
        st.stop()
    return False


@contextmanager
def plain_errors() -> Iterator[None]:
    """Shows an error as one line, not a traceback, as damage can come to light mid-page."""
    try:
        yield
    except UserError as error:
        widgets.notice(str(error), "error")


def panel(draw: Callable[..., None]) -> Callable[..., None]:
    """Decorates a part of a page whose own selectors redraw only that part."""
    return st.fragment(plain_errors()(draw))


def _start(title: str, purpose: str) -> Results | UserError | str:
    """Returns the run; or its error, already shown; or a sentence on why there is no run yet."""
    # Until app.py has run once, Streamlit serves a deep link straight from the pages folder.
    if not st.session_state.pop("through-menu", False):
        runpy.run_path(str(launch.APP))  # which comes back to this page, with the menu
        st.stop()
    st.set_page_config(f"{title} · Reasonscope")
    _ask_for_token()
    st.html(f"<style>{markup.STYLE}</style>")
    selection.carry(title)
    terms.forget()
    left, corner = st.columns([3, 1])
    with left.container(gap=None):
        st.title(md(title), anchor=False)
        st.caption(md(purpose))
    shown = _stamps()  # before the run is opened, so that no publish slips between the two
    run = _pick_run(corner.container(gap="xxsmall"))
    settled = isinstance(run, Results) and selected("run") != EXAMPLE and not _is_running(run)
    with st.sidebar:
        st.fragment(_refresh_on_publish, run_every="20s" if settled else "3s")(shown)
    return run


def _pick_run(corner: DeltaGenerator) -> Results | UserError | str:
    offered = offered_runs()
    if not offered:
        return "There are no runs here yet. Make one with: reasonscope run quick --out runs/quick"

    asked = selected("run")
    default = asked if asked in offered else _first_run(offered)
    name = choose("run", "Run", offered, default=default, within=corner)
    if asked and asked != name:
        widgets.notice(f"There is no run named {asked} here, so this is {name}.", "warning")
    select(run=name)

    run = open_run(offered[name])
    if run is None:
        return (
            f"{name} has published nothing yet, and will appear here when it does. If it is not "
            f"running, start it with: reasonscope run STUDY --out {offered[name]}"
        )
    if isinstance(run, UserError):
        widgets.notice(str(run), "error")
        return run
    done, stages = progress(run)
    if done < stages:
        corner.progress(done / stages, f"{done} of {stages} stages done")
    st.sidebar.caption(f"Model: {md(run.run['model'] or 'hosted')}")
    if run.run["random_weights"]:
        widgets.notice("This run used random weights: only its timings mean anything.", "warning")
    if name == EXAMPLE:
        _label_example(offered)
    return run


def _ask_for_token() -> None:
    token, address = listening.token(), st.get_option("server.address")
    local = not address or listening.is_loopback(address)
    if st.session_state.get("admitted") if token else local:
        return
    st.title("Reasonscope", anchor=False)
    if not token:
        message = f"Listening on {address} needs a token: set {listening.TOKEN_VARIABLE}."
        widgets.notice(message, "error")
        st.stop()
    with st.form("token", width=420):
        given = st.text_input("Token", type="password", autocomplete="current-password")
        submitted = st.form_submit_button("Open the dashboard", type="primary")
    if hmac.compare_digest(given.strip().encode(), token.encode()):
        st.session_state["admitted"] = True
        st.rerun()
    if submitted:
        widgets.notice(f"That is not this dashboard's {listening.TOKEN_VARIABLE}.", "error")
    st.stop()


def _stamps() -> list[object]:
    return [store.stamp(folder) for folder in launch.run_folders()]


def _refresh_on_publish(shown: list[object]) -> None:
    if _stamps() != shown:
        st.rerun()


def _is_running(run: Results) -> bool:
    return bool(run.value("SELECT 1 FROM stages WHERE state IN ('running', 'waiting')"))


def _first_run(offered: dict[str, Path]) -> str:
    """Returns the first run that opens. The example stands in while `quick` is computed."""
    example = open_run(offered[EXAMPLE]) if EXAMPLE in offered else None
    for name, folder in offered.items():
        run = open_run(folder)
        if isinstance(run, UserError) and len(offered) > 1:
            widgets.notice(str(run), "warning")
        if isinstance(run, Results):
            first_try = isinstance(example, Results) and run.run["name"] == "quick"
            if not (first_try and _is_running(run)):
                return name
    return EXAMPLE if example else next(iter(offered))


def _label_example(offered: dict[str, Path]) -> None:
    text = "This is the bundled example. It is not your run."
    name = next(iter(offered))
    own = open_run(offered[name])
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        if name == EXAMPLE:
            widgets.notice(f"{text} Make one with: reasonscope run quick --out runs/quick")
        elif isinstance(own, Results):
            done, stages = progress(own)
            widgets.notice(f"{text} Yours, {name}, has {done} of {stages} stages done.")
            st.button("Open my run", on_click=select, kwargs={"run": name})
        else:
            state = "cannot be read" if own else "has no results yet"
            widgets.notice(f"{text} Yours, {name}, {state}.")
