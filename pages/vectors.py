"""What the vectors are: their cosines, what they were made from, and their layers."""

import streamlit as st

from reasonscope.ui import shell, widgets
from reasonscope.ui.controls import choose_trial
from reasonscope.views import training, vectors

run = shell.start("Vectors", "How the vectors relate to each other, and how each was made.")
shell.require(run, "vectors")

widgets.show_all([training.curves(run, name) for name in training.trained(run)])
maps = [shown for refined in (False, True) if (shown := vectors.cosines(run, refined))]
with st.grid(max(1, len(maps))):
    widgets.show_all(maps)
extracts = run.value("SELECT bool_or(extracts) FROM tasks")
if extracts and shell.require(run, "probes", "vectors", stop=False):
    widgets.show(vectors.probes(run))
widgets.show_all([vectors.contrasts(run), vectors.layers(run)])
if mapped := vectors.mapped(run):
    with shell.plain_errors():
        task, vector, _ = choose_trial(run, mapped)
        widgets.show(vectors.layer_map(run, task, vector))
widgets.show(vectors.inventory(run))
