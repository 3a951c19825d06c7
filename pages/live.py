"""A playground: a conversation with the model, steered beside unsteered."""

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.ui import selection, shell, widgets
from reasonscope.ui.live import address, connection, making, recorded, settings
from reasonscope.ui.live.chat import Chat
from reasonscope.views.live import offers
from reasonscope.views.markup import md

run = shell.start_without_run("Live", "Talk to the model, with and without steering.")
status = connection.status()
try:
    view = address.read(run, status.health)
except UserError:
    selection.link("live", "Start a new set-up", ":material/restart_alt:")
    raise
finally:
    selection.keep()
setup, health = view.setup, status.health

with st.container():
    if not (online := connection.usable(status, view)) or not setup.sources:
        connection.watch()
    if refused := address.refusal():
        widgets.notice(refused, "error")
if not (online or selection.selected("setup") or selection.selected("sae")):
    if view.run:
        recorded.show(view.run, setup, view.sent)
    st.stop()

settings.vectors(view, health)
with st.container(horizontal=True, gap="xsmall", vertical_alignment="center"):
    making.ways(online)
    settings.system_message(setup)
    settings.decoding(setup)
with st.container():
    if health and online:
        making.form(view, health)
    settings.slider(setup, offers.side(health))

with st.container():
    try:
        vectors = [connection.vector_of(source, view, health, online) for source in setup.sources]
    except UserError:
        connection.pause()
        raise
    if meanings := offers.meanings([vector for vector in vectors if vector]):
        st.caption(md(meanings))
if None in vectors:
    st.caption("The conversation will appear once the backend has made this set-up's vector.")
else:
    Chat(view, health, online, setup.steering([vector for vector in vectors if vector])).show()
