"""The page's link to the backend: whether it can be used, and what it has made for this reader."""

from dataclasses import dataclass

import streamlit as st

from reasonscope.clients.live_client import Backend, Json, NoBackendError
from reasonscope.clients.live_conversation import Conversation
from reasonscope.errors import UserError
from reasonscope.processes import launch
from reasonscope.ui import widgets
from reasonscope.ui.live import address
from reasonscope.ui.live.address import View
from reasonscope.ui.selection import MissingError
from reasonscope.vectors import Vector
from reasonscope.views.live import offers, sources
from reasonscope.views.live.setup import Named, Setup, Source, Typed
from reasonscope.views.markup import md

_POLL_SECONDS = 3
_KEPT_CONVERSATIONS = 6  # so that Back, or a return to another vector, need not wait
_WEIGHTS = ("model", "revision", "device", "dtype")  # other values give other replies
_ABOUT = (*_WEIGHTS, "n_layers", "d_model", "vectors")


@dataclass(frozen=True)
class Status:
    """What the backend last said of itself, and why it does not answer now, if it does not."""

    health: Json | None
    problem: str | None = None
    absent: bool = False  # nothing listens at its address


def backend() -> Backend:
    """Returns the backend that the dashboard was started with."""
    return Backend(launch.backend_url())


@st.cache_data(ttl=_POLL_SECONDS - 1, show_spinner=False)
def _ask(url: str) -> Status:
    try:
        said, offered = Backend(url).health(), Backend(url).offered()
    except UserError as error:
        return Status(None, str(error), isinstance(error, NoBackendError))
    return Status({key: said[key] for key in _ABOUT} | {"offered": offered})


def status() -> Status:
    """Returns the backend's status. Its last health outlives an outage, and so do the controls."""
    now = st.session_state["live-status"] = _ask(launch.backend_url())
    if now.health:
        st.session_state["live-health"] = now.health
    return Status(st.session_state.get("live-health"), now.problem, now.absent)


@st.fragment(run_every=_POLL_SECONDS)
def watch() -> None:
    """Draws the page again once the backend's status changes."""
    if _ask(launch.backend_url()) != st.session_state["live-status"]:
        st.rerun()


def usable(status: Status, view: View) -> bool:
    """Returns whether the backend can answer this set-up. If not, says why and what to do."""
    command = offers.serve_command(view.run, launch.backend_url())
    if status.absent:
        advice = f"To steer live, forward that port from your GPU's machine, or start: {command}"
        widgets.notice(f"{status.problem} {advice}", "warning")
    elif status.problem or not status.health:
        widgets.notice(f"{status.problem} This page carries on when it is ready.", "warning")
    elif other := offers.mismatch(status.health, view.setup.model, view.run):
        widgets.notice(f"{other} Stop that backend, and start: {command}", "warning")
        if (health := status.health)["model"] != view.setup.model:
            label = md(f"Talk to {health['model']} instead")
            st.button(label, on_click=_switch_model, args=[health], icon=":material/swap_horiz:")
    else:
        return True
    return False


def _switch_model(health: Json) -> None:
    """Keeps the reader's words, which suit any model, and drops the other model's vectors."""

    def switched(old: Setup) -> Setup:
        new = offers.blank(None, health).changed(system=old.system, turns=old.turns)
        typed = [each for each in old.sources if isinstance(each, Typed)]
        fitting = [each for each in typed if each.layer < health["n_layers"]]
        first: list[Source] = [
            *fitting,
            *(Named(vector=name) for name in offers.offered(None, health)),
        ]
        return address.led_by(new, first[0], None) if first else new

    address.update(switched, task=None, **address.SENT)


def vector_of(source: Source, view: View, health: Json | None, online: bool) -> Vector | None:
    """Returns a source's vector, or None if it must wait for the backend to be `online`."""
    fitting = health if health and health["model"] == view.setup.model else None
    if vector := sources.at_hand(source, view.run, fitting["n_layers"] if fitting else None):
        if fitting:
            sources.check_fit(vector, source, fitting["n_layers"], fitting["d_model"])
        return vector
    if isinstance(source, Named):
        # If the run has vectors, the backend's may be another run's, so they never stand in.
        unserved = online and health and source.vector not in health["vectors"]
        if offers.offered(view.run, None) or unserved:
            raise MissingError("vector", source.vector)
    made: dict[str, Vector] = st.session_state.setdefault("live-vectors", {})
    template = view.setup.decoding.chat_template_kwargs
    key = repr((source.key, view.setup.model, view.run and view.run.path, template))
    # A running study may yet replace the backend's own vectors.
    if online and (key not in made or isinstance(source, Named)):
        with st.spinner(md(f"Preparing {source.label}")):
            made[key] = sources.fetched(source, view.setup, view.run, backend())
    return made.get(key)


def conversation(setup: Setup, health: Json | None, body: Json) -> Conversation:
    """Returns the reader's conversation under this request, and cancels the work of any other."""
    # Another model's backend writes nothing here, so the replies that there are stay on show.
    fitting = health if health and health["model"] == setup.model else None
    model = [setup.model, *(fitting[key] for key in _WEIGHTS if fitting)]
    kept = st.session_state.get("live-conversations", [])
    same = ((of, each) for of, each in kept if (of[: len(model)], each.body) == (model, body))
    model, current = next(same, None) or (model, Conversation(backend(), body))
    others = [(of, each) for of, each in kept if each is not current]
    for _, each in others:
        each.pause()
        each.resume()
    st.session_state["live-conversations"] = [(model, current), *others][:_KEPT_CONVERSATIONS]
    return current


def pause() -> None:
    """Cancels the work under way, for when the page cannot show its replies."""
    for _, each in st.session_state.get("live-conversations", []):
        each.pause()
