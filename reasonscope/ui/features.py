"""SAE features on a page. The network is used only when the reader asks for it."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd
import streamlit as st

from reasonscope.clients.neuronpedia import Feature, FeatureId, Neuronpedia
from reasonscope.errors import UserError
from reasonscope.store import Results
from reasonscope.ui import controls, selection, widgets
from reasonscope.vectors import UNSTEERED
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.features import Meanings, meanings
from reasonscope.views.markup import md, shaded

LOOK_UP = "look-up"  # the key of the URL that holds what was looked up
AROUND = 14  # tokens shown on each side of an example's peak


def feature_table(run: Results | None, sae: str, exhibit: Exhibit) -> pd.Series | None:
    """Shows a table with a "Feature" column, and any known meanings.

    A selected row opens its details, and is returned.
    """
    table, features = exhibit.table.copy(), exhibit.table["Feature"]
    known = meanings(run, sae, features)
    if any(labels := list(map(known.label, features))):
        table.insert(list(table).index("Feature") + 1, "Meaning", labels)
    how = f"{exhibit.how} Select a row to open that feature."
    row = widgets.pick(replace(exhibit, table=table, how=how), **{exhibit.name: "Feature"})
    fetch_button(known, features, exhibit.name)
    if row is not None:
        details(known, int(row["Feature"]), exhibit.name)
    return row


def fetch_button(known: Meanings, features: Iterable[int], key: str) -> None:
    """Shows a button that fetches the explanations that these features lack, if any do."""
    lacking = known.unfetched(dict.fromkeys(features))
    label = f"Fetch missing explanations from Neuronpedia ({len(lacking)})"
    if lacking and st.button(label, key=f"{key}-fetch", icon=":material/cloud_download:"):
        with st.spinner("Asking Neuronpedia"):
            assert known.listing
            found, problem = Neuronpedia().explain(known.listing, (id.feature for id in lacking))
        if found:
            st.rerun()
        widgets.notice(problem or "Neuronpedia has none of these features.", "warning")


def details(known: Meanings, feature: int, key: str) -> None:
    """Shows Neuronpedia's account of a feature if there is one, and where it fires in this run."""
    with st.container(border=True):
        contexts, explained = known.contexts.get(feature, []), known.explained.get(feature)
        label = known.label(feature)
        if known.mismatch:
            how = known.mismatch
        elif not known.listing:
            how = "Neuronpedia does not list this SAE, so its features have no explanations."
        else:
            how = "" if explained and explained.explanations else "No explanation is at hand."
        widgets.heading(f"Feature {feature}: {label}" if label else f"Feature {feature}", how)
        if explained:
            _account(explained)
        for context in contexts:
            start, arm = len(context["before"]), context["arm"]
            steering = arm if arm == UNSTEERED else f"steered by {arm}"
            widgets.text(
                context["before"] + context["token"] + context["after"],
                f"Activation {context['activation']:.1f} on {context['task']}, {steering}",
                [(start, start + len(context["token"]))],
            )
        _links(known.sae, feature, known.id(feature), key)


def _account(feature: Feature) -> None:
    if others := feature.explanations[1:]:
        widgets.text("\n".join(others), "Also described as")
    lists = {"Promotes": feature.promoted, "Suppresses": feature.suppressed}
    for column, (label, tokens) in zip(st.columns(2), lists.items(), strict=True):
        if tokens:
            with column:
                widgets.text("  ".join(map(repr, tokens)), label)
    if feature.density:
        st.caption(md(f"Fires on {feature.density:.3%} of the tokens in Neuronpedia's corpus."))


def _links(sae: str, feature: int, id: FeatureId | None, key: str) -> None:
    client = Neuronpedia()
    with st.container(horizontal=True, vertical_alignment="center"):
        selection.link("live", "Steer with it in Live", ":material/bolt:", sae=sae, feature=feature)
        if id is None:
            return
        st.link_button("Open in Neuronpedia", client.link(id), icon=":material/open_in_new:")
        embed = controls.toggle(f"embed-{key}", "Embed its page here")
    if embed:
        st.iframe(client.link(id, embed=True), height=420, alt=f"Neuronpedia's page for {id}")


def look_up() -> None:
    """Shows a form that looks up any feature on Neuronpedia, with or without a run."""
    text, box = selection.selected(LOOK_UP), f"choose-{LOOK_UP}"

    def ask() -> None:
        _answers().clear()  # so that asking again tries again
        selection.select(**{LOOK_UP: st.session_state[box], f"{selection.OPEN}{LOOK_UP}": None})

    st.session_state[box] = text or ""
    with st.form(LOOK_UP, border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        st.text_input("Link or id", key=box, placeholder="gemma-2-9b/14-gemmascope-res-16k/123")
        st.form_submit_button("Look up", icon=":material/search:", on_click=ask)
    if text is None:
        return
    if text not in _answers():
        try:
            client = Neuronpedia()
            id = client.parse(text)
            with st.spinner("Asking Neuronpedia"):
                _answers()[text] = id, client.look_up(id)
        except UserError as error:
            _answers()[text] = str(error)
    if isinstance(answer := _answers()[text], str):
        widgets.notice(answer, "error")
    else:
        _looked_up(*answer)


def _answers() -> dict[str, tuple[FeatureId, Feature] | str]:
    """What Neuronpedia gave for each text, or what went wrong, so that no redraw asks again."""
    return st.session_state.setdefault("looked-up", {})


def _looked_up(id: FeatureId, feature: Feature) -> None:
    widgets.heading(next(iter(feature.explanations), "Nobody has explained it yet"), str(id))
    _account(feature)
    limit = max((value for example in feature.examples for value in example.values), default=None)
    for example in feature.examples:
        peak = max(range(len(example.values)), key=example.values.__getitem__, default=0)
        window = slice(max(0, peak - AROUND), peak + AROUND + 1)
        st.html(shaded(example.tokens[window], example.values[window], limit))
    _links(id.sae, id.feature, id, LOOK_UP)
