"""Steer the model now. Every stop of the slider is generated at once."""

import streamlit as st

from reasonscope.processes import launch
from reasonscope.ui import live as panels
from reasonscope.ui import selection, shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.views import live
from reasonscope.views.formats import cell
from reasonscope.views.markup import md

MOST_TOKENS = 1024

run = shell.start_without_run("Live", "One prompt, with and without steering, as it is written.")
if sent := st.session_state.pop("sent", None):  # by a Send to Live button
    panels.set_prompt(sent)

url = launch.backend_url()
health = panels.health(url)
problem = health if isinstance(health, str) else live.mismatch(health, run)
names = [] if problem else live.offered(run, health, selection.selected("vector"))
if not names:
    lacking = "There is no vector yet. It will appear once one is made."
    widgets.notice(f"{problem} {live.remedy(run, url)}" if problem else lacking, "warning")
    panels.wait_for_change(url, health)
    if run:
        panels.recorded(run)
    st.stop()

controls = st.columns([3, 4, 1.5], vertical_alignment="bottom")
vector = choose("vector", "Vector", names, within=controls[0])
others = controls[1].multiselect(
    "Mix in", [name for name in names if name != vector], placeholder="Other vectors"
)
with controls[2].popover("Settings", icon=":material/tune:", width="stretch"):
    largest = st.number_input("Largest strength", 0.01, 100.0, live.reach(run, vector), 0.1)
    usual = 256 if health["device"] == "cuda" else 48
    max_tokens = st.number_input("Longest reply, in tokens", 1, MOST_TOKENS, usual, 16)
    temperature = st.number_input("Temperature", 0.0, 2.0, 0.0, 0.1)
    seed = st.number_input("Seed", 0, disabled=not temperature)
weights = {vector: 1.0}
with st.container(horizontal=True):
    for name in others:
        weights[name] = st.number_input(md(f"Weight of {name}"), -10.0, 10.0, 1.0, 0.25, width=240)

messages, again = panels.prompt_form(live.examples(run, vector))
asked = st.session_state.get("sent-strength", {}).get(vector)
stops = live.stops(largest, health["device"], asked)
strength = panels.slider("Strength", stops, asked or largest / 2)
if meanings := live.meanings(run, list(weights)):
    st.caption(md(meanings))

body = {
    "messages": messages,
    "steering": live.steering(run, weights),
    "chat_template_kwargs": run.study["chat_template"] if run else None,
    "thinking_budget": run.study["thinking"]["budget"] if run else None,
    "max_tokens": max_tokens,
    "temperature": temperature,
    "seed": seed,
}
shown_first = sorted(stops, key=lambda stop: stop not in (0, strength))
sweep = panels.current_sweep(url, body, shown_first, again)
panels.stream(sweep, strength, f"{' + '.join(weights)} at {cell(strength, '+g')}")
if strength and sweep.replies[strength].tokens:
    panels.shading(sweep, strength)
    panels.moved_features(run, sweep, strength)
