"""Where the choice between child and parent can be read inside the model, and where it is used."""

import streamlit as st

from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.features import feature_table
from reasonscope.ui.runs import has_rows
from reasonscope.views.bias import mechanism

DONORS = {"both": "Both ways", "child": "Child into parent", "parent": "Parent into child"}

run = shell.start(
    "Mechanism", "Where can the choice of child or parent be read, and where is it used?"
)
shell.require(run, "bias_probes", "mechanism")
for message in mechanism.notes(run):
    widgets.notice(message, "warning")

widgets.show(mechanism.readable_and_used(run))
if has_rows(run, "bias_patches"):
    donor = controls.choose("donor", "Patch", DONORS, describe=DONORS.get, buttons=True)
    widgets.show(mechanism.patches(run, None if donor == "both" else donor))
with controls.expander("probes", "All three probes, and the logit lens") as is_open:
    if is_open:
        widgets.show_all([*mechanism.probes(run), mechanism.lens(run)])
if shell.require(run, "bias_features", "bias-features", stop=False):
    for sae, exhibit in mechanism.features(run):
        if (row := feature_table(run, sae, exhibit)) is not None:
            found = mechanism.contexts(run, row["Fires most on"])
            with st.container(border=True, height=420 if found[2:] else "content"):
                for label, text, token in found:
                    widgets.text(text, label, [token])
