"""The panels of the Live page."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from reasonscope.clients.live_client import Backend, Json, Sweep
from reasonscope.errors import UserError
from reasonscope.evidence.phrases import describe
from reasonscope.store import Results
from reasonscope.ui import controls, selection, widgets
from reasonscope.ui.features import feature_table
from reasonscope.views import live, scores
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.live import Messages
from reasonscope.views.markup import md, shaded
from reasonscope.views.spans import HOW

_POLL_SECONDS = 3
_REPAINT_SECONDS = 0.08
state = st.session_state


@st.cache_data(ttl=_POLL_SECONDS - 1, show_spinner=False)
def health(url: str) -> Json | str:
    """Returns what the backend says of itself, or why it cannot be used."""
    try:
        said = Backend(url).health() | {"offered": Backend(url).offered()}
    except UserError as error:
        return str(error)
    return {key: said[key] for key in ("model", "revision", "device", "vectors", "offered")}


@st.fragment(run_every=_POLL_SECONDS)
def wait_for_change(url: str, shown: Json | str) -> None:
    """Reruns the page once the backend's `health` differs from the one `shown`."""
    if health(url) != shown:
        st.rerun()


def set_prompt(messages: Messages) -> None:
    """Puts a conversation into the prompt form."""
    state["live-messages"], state["live-text"] = messages, messages[-1]["content"]


def prompt_form(examples: dict[str, Messages]) -> tuple[Messages, bool]:
    """Shows the prompt, and returns the conversation and whether Generate was pressed.

    Until the reader edits it, the prompt is the first of the chosen vector's examples.
    """
    first = next(iter(examples.values()))
    if state.get("live-text") == state.get("live-default") != first[-1]["content"]:
        set_prompt(first)
        state["live-default"] = state["live-text"]
    *earlier, last = state["live-messages"]
    for message in earlier:
        widgets.text(message["content"], message["role"].capitalize())
    with (
        st.form("prompt", border=False),
        st.container(horizontal=True, vertical_alignment="bottom"),
    ):
        height: Any = 260 if len(state["live-text"]) > 1000 else "content"
        text = st.text_area("Prompt", key="live-text", height=height, persist_state="session")
        pressed = st.form_submit_button("Generate", type="primary", icon=":material/bolt:")
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.caption("Examples:", width="content")
        for label, messages in examples.items():
            short = md(label if len(label) < 48 else f"{label[:45]}…")
            st.button(short, f"example-{label}", on_click=set_prompt, args=[messages], size="small")
    return [*earlier, last | {"content": text}], pressed


def slider(label: str, strengths: list[float], wanted: float) -> float:
    """Shows a slider over these strengths, starting near `wanted`, and returns the choice."""

    def signed(strength: float) -> str:
        return cell(strength, "+g") if strength else "0"

    label += f", from {signed(strengths[0])} to {signed(strengths[-1])}"
    return st.select_slider(label, strengths, live.nearest(strengths, wanted), signed)


def side_by_side(slots: Sequence[Any], texts: Sequence[str], labels: Sequence[str]) -> None:
    """Shows two texts in two slots, with their differences marked."""
    differences = live.differences(*texts)
    for slot, text, label, marks in zip(slots, texts, labels, differences, strict=True):
        with slot:
            widgets.text(text, label, marks)


def current_sweep(url: str, body: Json, strengths: list[float], again: bool) -> Sweep:
    """Returns the sweep in hand if it is of this request. Otherwise a new one replaces it."""
    sweep = state.get("live-sweep")
    if again or not sweep or (sweep.body, set(sweep.replies)) != (body, set(strengths)):
        if sweep:
            sweep.cancel()
        sweep = state["live-sweep"] = Sweep(Backend(url), body, strengths)
    return sweep


def stream(sweep: Sweep, strength: float, label: str) -> None:
    """Repaints both replies until all stops have ended. Moving the slider reruns the page."""
    slots, status = [column.empty() for column in st.columns(2)], st.empty()
    pair = sweep.replies[0], sweep.replies[strength]
    while True:
        ended = sweep.ended.is_set()
        side_by_side(slots, [reply.text for reply in pair], ["Unsteered", label])
        finished = sum(bool(reply.finish) for reply in sweep.replies.values())
        cut = " Cut off at the token limit." * any(reply.finish == "length" for reply in pair)
        status.caption(
            f"{finished} of {len(sweep.replies)} stops ready. Differences are marked.{cut}"
        )
        if ended:
            break
        sweep.ended.wait(_REPAINT_SECONDS)
    if sweep.problem:
        raise UserError(f"{sweep.problem.rstrip('.')}. Press Generate to try again.")


def shading(sweep: Sweep, strength: float) -> None:
    """Shows a finished reply, with each token shaded by how much likelier steering made it."""
    found = sweep.inspect("/v1/shifts", strength)
    span = describe(found["pieces"], found["shifts"])
    phrase, ends = span["phrase"], (span["start"], span["stop"])
    with st.container(border=True):
        title = f"Steering favoured “{phrase}” most" if phrase else "Steering favoured no phrase"
        widgets.heading(title, HOW)
        st.html(shaded(found["pieces"], found["shifts"], span=ends if phrase else None))


def moved_features(run: Results | None, sweep: Sweep, strength: float) -> None:
    """Shows the SAE features that steering moved most in a finished reply."""
    with st.spinner("Reading SAE features"):
        found = sweep.inspect("/v1/features", strength)
    if found["sae"] is None:
        st.caption(
            "Features that steering moved appear here once the backend's run has an SAE. "
            "One trained for the run needs the run's files folder too."
        )
    elif not found["features"]:
        st.caption(f"Steering moved no feature of the SAE at layer {found['layer']}.")
    else:
        frame = live.feature_frame(found["features"])
        top = frame.to_dict("records")[0]
        exhibit = Exhibit(
            "moved-features",
            f"Steering moved feature {top['Feature']} most, by {cell(top['Change'], '+.2f')}",
            f"Mean SAE activations at layer {found['layer']} over the steered reply, read with "
            "and without the vector.",
            frame,
            formats={"Change": "+.3f"},
        )
        feature_table(run, found["sae"], exhibit)


def recorded(run: Results) -> None:
    """Shows the run's own replies at each strength, for when there is no backend."""
    swept = scores.swept(run)
    if not swept:
        return widgets.notice("This run has no recorded sweep to show instead.")
    widgets.heading(
        "Recorded sweeps",
        "These replies were generated when the study ran. Nothing here is live. "
        "Highlights mark where they differ.",
    )
    task, vector, beside = controls.choose_trial(run, swept)
    items = live.recorded_items(run, task, vector, selection.selected("item"))
    item = controls.choose("item", "Item", items, within=beside)
    prompt, texts = live.recorded(run, task, vector, item)
    widgets.text(prompt, "Prompt")
    chosen = run.value("SELECT strength FROM choices WHERE task = ? AND arm = ?", [task, vector])
    strength = slider("Recorded strength", list(texts), chosen or max(texts))
    labels = ["Unsteered (recorded)", f"{vector} at {cell(strength, '+g')} (recorded)"]
    side_by_side(st.columns(2), [texts.get(0, ""), texts[strength]], labels)
