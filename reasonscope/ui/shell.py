"""What every page starts with: the token, the choice of run, and what to know about that run."""

import hmac
import runpy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from reasonscope import store
from reasonscope.errors import UserError
from reasonscope.processes import launch, listening
from reasonscope.store import Results, activity
from reasonscope.ui import selection, terms, widgets
from reasonscope.ui.controls import choose
from reasonscope.ui.runs import EXAMPLE, has_rows, offered_runs, open_run, progress
from reasonscope.ui.selection import MissingError, select, selected
from reasonscope.views import markup
from reasonscope.views.markup import md

_MARK = f"""<g fill="none" stroke-width="3" stroke-linecap="round" stroke-linejoin="round">
<circle cx="16" cy="16" r="14" stroke="{markup.BLUE}"/>
<path d="M10.5 21.5l11-11m-8 0h8v8" stroke="{markup.ORANGE}"/></g>"""
_NAME = f"""<text x="41" y="24" font-family="sans-serif" font-size="22" font-weight="bold"
textLength="148" fill="{markup.BLUE}">Reasonscope</text>"""
_SVG = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} 32" width="{0}">{1}</svg>'
# On a phone the menu covers the page, and only Streamlit's own menu closes after a tap.
_MENU_CLOSES = """<script>document.querySelector(".st-key-menu").onclick = event => {
    if (event.target.closest("a") && matchMedia("(max-width: 768px)").matches)
        document.querySelector("[data-testid=stSidebarCollapseButton] button").click()
}</script>"""
_MENU_STYLE = """
.st-key-menu { margin-top: -3.2rem }
.st-key-menu [data-testid=stCaptionContainer] p { margin: .7rem 0 1.1rem; font-weight: 600 }
.st-key-menu [data-testid=stElementContainer]:has(.stPageLink) { margin: 0 }
"""
# Streamlit marks the open page's link, but does not know that the home page is the first one.
_HOME_STYLE = """
.st-key-menu a[href^={0}] {{ background: #97a6c326 }}
.st-key-menu a[href^={0}] p {{ font-weight: 600 }}
"""


def serve(menu: Mapping[str, Mapping[str, str]]) -> None:
    """Shows the menu and the chosen page. `menu` gives, under each heading, its pages' icons."""
    names = [name for icons in menu.values() for name in icons]
    pages = [st.Page(f"pages/{name}.py", title=name.capitalize()) for name in names]
    # The default page has no address for a link to name, so it is a second copy of the first.
    home = st.Page(f"pages/{names[0]}.py", title=pages[0].title, url_path="home", default=True)
    page = st.navigation([*pages, home], position="hidden")
    st.session_state.update({"page": page.title.lower(), "through-menu": True})
    _brand(page.title)
    _ask_for_token()
    at_home = _HOME_STYLE.format(names[0]) if page is home else ""
    st.html(f"<style>{markup.STYLE}{_MENU_STYLE}{at_home}</style>")
    selection.depart()
    with st.container():
        if not selected("run") and (offered := offered_runs()):
            select(run=_first_run(offered))  # or the same link would open a newer run tomorrow
    with st.sidebar.container(key="menu", gap=None):
        for heading, icons in menu.items():
            st.caption(md(heading))
            for name, icon in icons.items():
                query = selection.menu_query(name)
                link = partial(st.page_link, f"pages/{name}.py", query_params=query)
                link(icon=f":material/{icon}:", width="stretch")
        st.html(_MENU_CLOSES, unsafe_allow_javascript=True)
    with plain_errors():
        page.run()


def head(title: str, purpose: str) -> DeltaGenerator:
    """Heads a page that needs no run, and returns the corner beside its title."""
    # Until app.py has run once, Streamlit serves a deep link straight from the pages folder.
    if not st.session_state.pop("through-menu", False):
        runpy.run_path(str(launch.APP))  # which comes back to this page, with the menu
        st.stop()
    terms.forget()
    left, corner = st.columns([3, 1])
    with left.container(gap=None):
        st.title(md(title), anchor=False)
        st.caption(md(purpose))
    return corner.container(gap="xxsmall")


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
        widgets.notice(str(error), "warning" if isinstance(error, MissingError) else "error")


def panel(draw: Callable[..., None]) -> Callable[..., None]:
    """Decorates a part of a page whose own selectors redraw only that part."""
    return st.fragment(plain_errors()(draw))


def refresh_on_publish(shown: list[object] | None = None, every: str = "3s") -> None:
    """Draws the page again once any run publishes, starts or dies."""
    shown = _stamps() if shown is None else shown

    def check() -> None:
        if _stamps() != shown:
            st.rerun()

    with st.sidebar:
        st.fragment(check, run_every=every)()


def _brand(title: str) -> None:
    """Sets the window's title and icon. Without our icon, it would fetch one from Google."""
    icon = _SVG.format(32, _MARK)
    st.set_page_config(f"{title} · Reasonscope", icon, "wide", initial_sidebar_state=250)
    st.logo(_SVG.format(192, _MARK + _NAME), icon_image=icon)


def _start(title: str, purpose: str) -> Results | UserError | str:
    """Returns the run; or its error, already shown; or a sentence on why there is no run yet."""
    corner = head(title, purpose)
    shown = _stamps()  # before the run is opened, so that no publish slips between the two
    run = _pick_run(corner)
    settled = isinstance(run, Results) and selected("run") != EXAMPLE and run.state() != "running"
    refresh_on_publish(shown, "20s" if settled else "3s")
    return run


def _pick_run(corner: DeltaGenerator) -> Results | UserError | str:
    offered = offered_runs()
    if not offered:
        return "There are no runs here yet. Make one with: reasonscope run quick --out runs/quick"

    name = choose("run", "Run", offered, within=corner)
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
    if (state := run.state()) == "running":
        corner.progress(done / stages, f"Running: {done} of {stages} stages done")
    elif state != "finished":
        corner.caption(f":orange[{state.capitalize()}] after {done} of {stages} stages")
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
    return [(store.stamp(folder), activity.is_running(folder)) for folder in launch.run_folders()]


def _first_run(offered: dict[str, Path]) -> str:
    """Returns the first run that opens. The example stands in while `quick` is computed."""
    example = open_run(offered[EXAMPLE]) if EXAMPLE in offered else None
    for name, folder in offered.items():
        run = open_run(folder)
        if isinstance(run, UserError) and len(offered) > 1:
            widgets.notice(str(run), "warning")
        if isinstance(run, Results):
            first_try = isinstance(example, Results) and run.run["name"] == "quick"
            if not (first_try and run.state() == "running"):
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
            selection.link(st.session_state["page"], "Open my run", run=name)
        else:
            state = "cannot be read" if own else "has no results yet"
            widgets.notice(f"{text} Yours, {name}, {state}.")
