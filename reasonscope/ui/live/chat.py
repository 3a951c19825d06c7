"""The conversation: its replies as they are written, the box for a message, and its buttons."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import streamlit as st

from reasonscope.clients.live_client import Json
from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.features import feature_table
from reasonscope.ui.live import address, connection
from reasonscope.ui.live.address import View
from reasonscope.ui.selection import selected
from reasonscope.ui.study_handover import judge_button
from reasonscope.vectors import Vector
from reasonscope.views.live import download, offers, transcript
from reasonscope.views.live.setup import File, Named, Setup, is_held
from reasonscope.views.markup import md

_REPAINT_SECONDS = 0.08
_SHADES = {
    transcript.PROJECTION: "Projection",
    transcript.EFFECT: "Steering's effect",
    transcript.DIFFERENCES: "Differences",
}


@dataclass
class Chat:
    """One drawing of the conversation. `online` says whether the backend can be asked."""

    view: View
    health: Json | None
    online: bool
    steering: list[Vector]

    def __post_init__(self) -> None:
        self.setup = self.view.setup
        self.stops = self.setup.stops(offers.side(self.health))
        body = self.setup.request(self.steering)
        if self.view.sent:
            body |= self.view.sent.records(self.setup)
        self.conversation = connection.conversation(self.setup, self.health, body)
        self._painted: dict[int, str] = {}

    def show(self) -> None:
        """Draws everything, and then follows the replies until they end or the reader acts."""
        setup, conversation = self.setup, self.conversation
        if not self.online:
            conversation.pause()  # so that it starts afresh when the backend is back
        if st.session_state.get("live-offline"):
            conversation.forget_problem()
        st.session_state["live-offline"] = not self.online

        with st.container(border=True, key="live-chat"):
            slots = [st.empty() for _ in setup.turns]
            if not setup.turns:
                self._starters()
            progress = st.empty()
            st.chat_input("Write a message", key="live-message", on_submit=self._submit)
            with st.container(horizontal=True, vertical_alignment="center", gap="small"):
                stop = st.empty()
                shade = self._buttons()
            legend = st.empty()
        with st.container():
            self._sharing()
        features = st.container()

        if busy := self._advance():
            stop.button("Stop", on_click=conversation.stop, icon=":material/stop:", type="primary")
        while busy:
            self._paint(slots, shade, True)
            progress.caption(f"Writing. {self._ready()}")
            conversation.wait(_REPAINT_SECONDS)
            busy = self._advance()
        self._paint(slots, shade, False)
        stop.empty()
        progress.empty()
        with progress.container():
            self._outcome(stop)
        if setup.turns and self.steering:
            with legend.container(), shell.plain_errors():
                self._shade(slots, shade)
            with features, shell.plain_errors():
                self._features()

    def _advance(self) -> bool:
        return self.online and self.conversation.advance(self.setup.turns, self.stops)

    def _finished(self, strength: float) -> bool:
        return bool(self.conversation.reply(self.setup.turns, strength).finish)

    def _ready(self) -> str:
        ready = f"{sum(map(self._finished, self.stops))} of {len(self.stops)} strengths ready."
        return ready if len(self.stops) > 1 else ""

    def _paint(self, slots: list[Any], shade: str, busy: bool) -> None:
        blocks = transcript.turns_html(self.conversation, self.setup, shade, self.view.sent, busy)
        for n, (slot, html) in enumerate(zip(slots, blocks, strict=True)):
            if self._painted.get(n) != html:
                slot.html(html)
                self._painted[n] = html

    def _outcome(self, button: Any) -> None:
        """Says how the writing ended, and offers to go on if it ended early."""
        conversation, icon = self.conversation, ":material/play_arrow:"
        if not self.setup.turns:
            return
        if conversation.problem and self.online:
            widgets.notice(conversation.problem, "error")
            connection.watch()
        if self.online and not all(map(self._finished, self.stops)):
            button.button("Resume", on_click=conversation.resume, icon=icon, type="primary")
        note = transcript.sent_note(conversation, self.setup, self.view.sent, self.health)
        waiting = "Waiting for the backend: the top of the page says why."
        st.caption(md(f"{self._ready()} {note if self.online else waiting}"))

    def _starters(self) -> None:
        first = next((s.vector for s in self.setup.sources[:1] if isinstance(s, Named)), None)
        st.caption("Each message is answered twice, without and with steering. Try one of these:")
        with st.container(horizontal=True, gap="xsmall"):
            for n, (label, text) in enumerate(offers.examples(self.view.run, first).items()):
                short = md(label if len(label) < 48 else f"{label[:45]}…")
                st.button(short, f"live-starter-{n}", on_click=self._say, args=[text], size="small")

    def _submit(self) -> None:
        if (text := st.session_state["live-message"]).strip():
            self._say(text)

    def _say(self, text: str) -> None:
        """Adds a turn. It replaces the last one if the reader stopped that, or it was refused."""
        conversation, turns = self.conversation, self.setup.turns
        answered = self._finished(0) and self._finished(self.setup.strength)
        halted = conversation.stopped or conversation.problem
        begun = len(turns) < 2 or conversation.reply(turns[:-1], self.setup.strength).finish
        replaced = bool(turns and halted and begun and not answered)
        conversation.resume()

        def added(old: Setup) -> Setup:
            old = old.without_last_turn() if replaced else old
            return old.changed(turns=(*old.turns, text))

        if not address.update(added):
            st.session_state["live-message"] = text  # so that it can be shortened

    def _buttons(self) -> str:
        """Shows the buttons under the box, and returns the chosen shading."""
        if not self.setup.turns:
            return transcript.PROJECTION
        st.button("Undo", on_click=self._undo, icon=":material/undo:", type="tertiary")
        st.button("Clear", on_click=self._clear, icon=":material/delete_sweep:", type="tertiary")
        st.space("stretch")
        return controls.choose(
            "shade",
            "Shade by",
            _SHADES,
            describe=_SHADES.__getitem__,
            buttons=True,
            label_visibility="collapsed",
            disabled=not self.steering,
        )

    def _undo(self) -> None:
        """Takes the last message back into the box, to be edited."""
        self.conversation.resume()
        st.session_state["live-message"] = self.setup.turns[-1]
        address.update(Setup.without_last_turn)

    def _clear(self) -> None:
        self.conversation.resume()

        def cleared(old: Setup) -> Setup:
            old = old.changed(turns=(), given=(), options=(), prefill="")
            if not self.view.sent:
                return old
            # A sent item's token limit, which may be a few tokens, would not suit a new prompt.
            return old.changed(
                system="", decoding=offers.blank(self.view.run, self.health).decoding
            )

        address.update(cleared, **address.SENT)

    def _shade(self, slots: list[Any], shade: str) -> None:
        for path, turns, strength in transcript.readings(self.setup, shade) * self.online:
            reply = self.conversation.reply(turns, strength)
            if reply.finish and (reply.tokens or shade == transcript.PROJECTION):
                self.conversation.inspect(path, turns, strength)
                self._paint(slots, shade, False)
        scale = transcript.scale(self.conversation, self.setup)
        st.caption(md(transcript.legend(self.setup, shade, scale)))

    def _sharing(self) -> None:
        setup, health = self.setup, self.health
        with st.container(horizontal=True, vertical_alignment="center"):
            if health and self.online and len(self.steering) == 1:
                judge_button(lambda: self.steering[0], setup.strength, health["model"])
            elif self.online and self.steering:
                why = "A study takes one vector, but these differ in mode, site or first position."
                st.button("Judge this vector", icon=":material/gavel:", disabled=True, help=why)
            if health and health["model"] == setup.model and setup.turns:
                parts = setup, health, self.steering, self.conversation, self.stops
                make = partial(download.archive, *parts)
                widgets.download("Download with Python", make, "live.zip", "application/zip")
            note = "To share this set-up, copy the page's address."
            if is_held(selected("setup") or ""):
                note += " The conversation is long, so the link works only on this dashboard."
            elif any(isinstance(source, File) for source in setup.sources):
                note += " Its uploaded file stays here, so the link works only on this dashboard."
            st.caption(note, width="content")

    def _features(self) -> None:
        """Shows, on request, the SAE features that steering moved most in the last reply."""
        setup = self.setup
        reply = self.conversation.reply(setup.turns, setup.strength)
        if not (self.online and setup.strength and reply.finish and reply.tokens):
            return
        with controls.expander("features", "SAE features that steering moved") as is_open:
            if not is_open:
                return
            with st.spinner("Reading SAE features"):
                found = self.conversation.inspect("/v1/features", setup.turns, setup.strength)
            if found["sae"] is None:
                st.caption("The backend's run has no SAE, or lacks the files folder that holds it.")
            elif not found["features"]:
                st.caption(f"Steering moved no feature of the SAE at layer {found['layer']}.")
            else:
                feature_table(self.view.run, found["sae"], transcript.moved_features(found))
