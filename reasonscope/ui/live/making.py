"""The forms that give Live a new vector: from typed examples, an SAE's feature, or a file."""

import re
from collections.abc import Callable

import streamlit as st

from reasonscope.clients.live_client import MAX_EXAMPLES, MAX_PASSAGE, Json
from reasonscope.clients.neuronpedia import Neuronpedia
from reasonscope.errors import UserError
from reasonscope.processes import uploads
from reasonscope.ui import shell, widgets
from reasonscope.ui.live import address, connection
from reasonscope.ui.live.address import View
from reasonscope.ui.selection import select, selected
from reasonscope.vectors.files import SUFFIXES
from reasonscope.views.live.setup import Feature, File, Source, Typed
from reasonscope.views.markup import md

_WAYS = {"examples": "From examples", "feature": "SAE feature", "file": "Upload"}
_USUAL_DEPTH = 0.4  # as in a study that names no layer


def ways(online: bool) -> None:
    """Shows the buttons that open a form."""
    st.session_state["live-make"] = selected("make") if selected("make") in _WAYS else None
    st.segmented_control(
        "A new vector",
        list(_WAYS),
        format_func=lambda way: f":material/add: {_WAYS[way]}",
        key="live-make",
        on_change=lambda: select(make=st.session_state["live-make"]),
        label_visibility="collapsed",
        disabled=not online and not selected("make"),
    )


def form(view: View, health: Json) -> None:
    """Shows the form that is open, if any is. Its vector, once made, steers the conversation."""
    forms: dict[str | None, Callable[[View, Json], Source | None]]
    forms = {"examples": _examples, "feature": _feature, "file": _file}
    if not (ask := forms.get(selected("make"))):
        return
    with st.container(border=True), shell.plain_errors():
        if source := ask(view, health):
            connection.vector_of(source, view, health, True)  # so that a fault leaves the form open
            address.update(lambda old: address.led_by(old, source, view.run), make=None)
            st.rerun()


def _examples(view: View, health: Json) -> Source | None:
    last = next((each for each in view.setup.sources if isinstance(each, Typed)), None)
    st.caption(
        "Write some replies on each side, one a line. The vector leads from the mean activations "
        "of the second list to those of the first. Give several on each side."
    )
    with st.form("live-examples", border=False):
        sides = {}
        for column, side, label, sample in zip(
            st.columns(2),
            ("positive", "negative"),
            ("More like these", "Less like these"),
            ("Arr, the sea be rough today, matey!", "The sea is rough today."),
            strict=True,
        ):
            before = "\n".join(getattr(last, side, ()))
            typed = column.text_area(
                label, before, 160, key=f"live-{side}", placeholder=sample, persist_state="session"
            )
            sides[side] = [line.strip() for line in typed.splitlines() if line.strip()]
        with st.container(horizontal=True, vertical_alignment="bottom"):
            name = st.text_input("Name", last.name if last else "mine", 40, width=200)
            top = health["n_layers"] - 1
            usual = min(top, last.layer if last else round(_USUAL_DEPTH * health["n_layers"]))
            layer = st.number_input("Layer", 0, top, usual, width=140)
            if not st.form_submit_button("Make the vector", type="primary"):
                return None
    if not all(sides.values()):
        raise UserError("Write at least one example on each side.")
    for lines in sides.values():
        if len(lines) > MAX_EXAMPLES:
            raise UserError(f"A side has {len(lines):,} examples. Keep at most {MAX_EXAMPLES}.")
        if len(longest := max(lines, key=len)) > MAX_PASSAGE:
            raise UserError(
                f"The example that begins “{longest[:30]}” has {len(longest):,} characters. Keep "
                f"it to {MAX_PASSAGE:,}, and put each example on its own line."
            )
    return Typed.checked(name=name.strip() or "mine", layer=layer, **sides)


def _file(view: View, health: Json) -> Source | None:
    with st.form("live-file", border=False):
        file = st.file_uploader(f"A vector file of up to {uploads.MAX_MB} MB", list(SUFFIXES))
        with st.container(horizontal=True, vertical_alignment="bottom"):
            top = health["n_layers"] - 1
            layer = st.number_input("Layer", 0, top, None, placeholder="The file's own", width=200)
            if not st.form_submit_button("Steer with it", type="primary"):
                return None
    if file is None:
        raise UserError("Choose a file first.")
    held = uploads.hold(file.name, file.getvalue(), SUFFIXES)
    return File(upload=held.id, name=held.name, layer=layer)


@st.cache_data(show_spinner="Listing the published SAEs")
def _published(model: str) -> list[str]:
    return connection.backend().get("/v1/saes")["neuronpedia"]


def _feature(view: View, health: Json) -> Source | None:
    own = view.run.rows("FROM saes ORDER BY role <> 'features', role") if view.run else []
    listed = [sae["neuronpedia"] for sae in own if sae["neuronpedia"]] + _published(health["model"])
    mine = "This run's {role} SAE: layer {layer}, width {width:,}"
    labels = {sae["name"]: mine.format(**sae) for sae in own} | {sae: sae for sae in listed}
    if not labels:
        widgets.notice(f"This run has no SAE, and none is published for {health['model']}.")
        return None
    if listed and (found := _search(list(dict.fromkeys(listed)))):
        return found
    with (
        st.form("live-feature", border=False),
        st.container(horizontal=True, vertical_alignment="bottom"),
    ):
        sae = st.selectbox("SAE", list(labels), format_func=labels.__getitem__, width=380)
        feature = st.number_input("Feature", 0, width=140)
        asked = st.form_submit_button("Steer with it", type="primary")
    if not listed:
        st.caption(
            "Neuronpedia lists no SAE of this model, so there are no explanations to search."
        )
    return Feature.checked(sae=sae, feature=feature) if asked else None


def _search(listed: list[str]) -> Source | None:
    """Shows a search of Neuronpedia's explanations. Returns the match that the reader clicked."""
    families: dict[str, list[str]] = {}
    for sae in listed:
        families.setdefault(re.sub(r"/\d+-", "/", sae, count=1), []).append(sae)
    with (
        st.form("live-search", border=False),
        st.container(horizontal=True, vertical_alignment="bottom"),
    ):
        query = st.text_input("Search Neuronpedia's explanations", placeholder="golden retrievers")
        family = st.selectbox("In every layer of", list(families), width=300)
        if st.form_submit_button("Search", icon=":material/search:"):
            st.session_state.pop("live-matches", None)
            with st.spinner("Asking Neuronpedia"):
                st.session_state["live-matches"] = Neuronpedia().search(query, families[family])
    matches = st.session_state.get("live-matches")
    if matches == {}:
        st.caption("Neuronpedia found no explanation like that.")
    chosen = None
    with st.container(gap=None):
        for id, text in (matches or {}).items():
            label = md(f"{text[:160] or 'No explanation'} · {id.sae.split('/')[1]}, {id.feature}")
            if id.sae in listed and st.button(
                label, f"live-{id}", icon=":material/bolt:", type="tertiary"
            ):
                chosen = Feature.checked(sae=id.sae, feature=id.feature)
    return chosen
