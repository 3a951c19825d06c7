"""A model that stays loaded, with everything that can be asked of it."""

import math
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
import transformers

from reasonscope.api import studies
from reasonscope.api.extract import extract
from reasonscope.api.results import Run
from reasonscope.api.study_file import StudyFile
from reasonscope.api.tables import Table
from reasonscope.api.task import Task
from reasonscope.api.train import training_study
from reasonscope.backend.engine import Engine, load_engine
from reasonscope.backend.model import Messages, ModelCard, card_from
from reasonscope.backend.model.checksum import checksum
from reasonscope.backend.model.loading import silent
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.steering import steering_edits
from reasonscope.disk.weights import identify_all
from reasonscope.errors import UserError, located
from reasonscope.precompute.runtime.loaded import Loaded, is_lent
from reasonscope.precompute.runtime.machine import release_memory
from reasonscope.precompute.runtime.progress import Bar, say
from reasonscope.precompute.runtime.stage import card_of, number
from reasonscope.precompute.sweep.checks import check_template
from reasonscope.study import Settings
from reasonscope.study.files import validate
from reasonscope.vectors import Vector

T = TypeVar("T")

# The model whose weights the call under way has already checked, as that reads them all.
_checked = ContextVar["Model | None"]("checked", default=None)


def load(
    model: str | Path | tuple[Any, Any] | Any,
    tokenizer: Any = None,
    *,
    progress: bool = True,
    **settings: Any,
) -> "Model":
    """Load a Hugging Face id or a folder, or wrap a transformers model and its tokenizer.

    `settings` are a study's keys about its model: `device`, `dtype`, `memory_gb`, `max_rows`,
    `revision`, `random_weights` and `chat_template`. A model that is passed in is never changed.
    Without `progress`, nothing is printed and no bar is shown.
    """
    if isinstance(model, tuple):
        model, tokenizer = model
    named = isinstance(model, str | Path)
    paired = isinstance(model, torch.nn.Module) and isinstance(
        tokenizer, transformers.PreTrainedTokenizerBase
    )
    if not (paired or (named and tokenizer is None)):
        raise UserError("Give a model's id or folder, or a transformers model and its tokenizer.")
    allowed = ["memory_gb", "max_rows", "chat_template"]
    allowed += ["device", "dtype", "revision", "random_weights"] * named
    for key in settings.keys() - set(allowed):
        raise UserError(f"{key} is not a setting of this model. Choose from: {', '.join(allowed)}.")
    checked = validate(Settings, settings | {"model": str(model) if named else None}, "load")
    return Model(checked, None if named else (model, tokenizer), progress)


class Model:
    """What `load` returns. `engine` runs it, and `card` holds its config and tokenizer."""

    def __init__(self, settings: Settings, given: tuple[Any, Any] | None, progress: bool) -> None:
        self._settings, self._given, self.progress = settings, given, progress
        self._loaded: Loaded | None = None
        self.loaded()

    @property
    def card(self) -> ModelCard:
        return self.engine.card

    @property
    def engine(self) -> Engine:
        return self.loaded().engine

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def loaded(self) -> Loaded:
        """The engine, with what identifies its weights. It is built when there is none."""
        s, tell = self._settings, say if self.progress else silent
        weights: str | None
        # A scorer may use the model in the middle of a run, from any thread.
        if self._loaded and (_checked.get() is self or is_lent(self._loaded)):
            return self._loaded
        if self._given:
            # Its owner may have trained or moved it since the last call.
            weights = checksum(*self._given)
            if not (self._loaded and self._loaded.weights == weights):
                self.close()
                card = replace(card_from(*self._given), revision=weights)
                card = replace(card, name=f"{Path(card.name).name} (in memory)")
                check_template(card, s)
                engine = Engine(card, self._given[0], s.memory_gb, s.max_rows)
                engine.announce(tell)
                self._loaded = Loaded(engine, weights)
        elif self._loaded is None:
            card = card_of(s)
            check_template(card, s)
            weights = identify_all(card.checkpoints, tell)
            engine = load_engine(
                card, s.device, s.dtype, s.random_weights, s.memory_gb, s.max_rows, say=tell
            )
            self._loaded = Loaded(engine, weights, s.random_weights)
        assert self._loaded
        return self._loaded

    @contextmanager
    def _one_call(self) -> Iterator[None]:
        """Meanwhile the weights are taken to stay as they are now."""
        self.loaded()
        before = _checked.set(self)
        try:
            yield
        finally:
            _checked.reset(before)

    def close(self) -> None:
        """Give back the memory that the engine holds. The next call builds it again."""
        if self._loaded:
            self._loaded = None
            release_memory()

    def fingerprint(self) -> str | None:
        """What stands for this model in the key of a scorer or method that uses it."""
        return self.loaded().weights

    def __repr__(self) -> str:
        card = self.card
        return f"<Model {card.name}: {card.n_layers} layers of width {card.d_model}>"

    def generate(
        self,
        prompts: str | Iterable[str | Messages],
        steering: Vector | None = None,
        strength: float = 1.0,
        *,
        max_new_tokens: int = 256,
        steer_from: str | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        chat_template: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """A reply to each prompt, which is a user's message or a list of chat messages.

        Replies are greedy unless `temperature` is above 0. `steer_from` is "generated",
        "last_prompt_token" or "prompt"; by default it is the vector's own, which is the first.
        """
        asked = {"max_new_tokens": max_new_tokens, "top_p": top_p, "seed": seed}
        asked |= {"temperature": temperature} if temperature else {}
        with self._one_call():
            engine, template = self.engine, self._template(chat_template, **asked)
        [strength] = _numbers([strength])
        if isinstance(prompts, pd.DataFrame | Mapping):
            raise UserError("Give a list of prompts, such as one column of the table.")
        if steering is not None:
            [vector] = _listed(Vector, [steering])
            steering = replace(vector, steer_from=steer_from or vector.steer_from)
        edits, rows = steering_edits(steering, strength), []
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts):
            with located(f"Prompt {index + 1}"):
                tokens = engine.card.prompt(_messages(prompt), **template)
            sampling = Sampling(max_new_tokens, temperature, number(seed, index), top_p)
            rows.append(Row(tokens, (), sampling, edits))
        with self._bar("generate", engine, len(rows)):
            return [engine.card.decode(end.tokens) for end in engine.run(rows)]

    def extract(
        self,
        pairs: Table | str | Path | None = None,
        layer: int | Iterable[int] | str | None = None,
        *,
        chat_template: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> Any:
        """A vector from a table, by default with the columns `prompt`, `positive` and `negative`.

        Its strength is a share of the residual stream's norm, so 0.1 to 0.5 is the usual range.
        `layer` is by default 40% of the way up, and several give one vector that acts at all.
        `keys` are a contrast's, with `name`, `seed`, `sae` and `extraction`. A list of methods
        gives a list of vectors. Rows that are dev or test questions of `tasks` are left out.
        """
        with self._one_call():
            keys |= {"chat_template": self._template(chat_template)}
            keys |= {"random_weights": self._settings.random_weights}
            bar = partial(self._bar, "extract", self.engine) if self.progress else None
            return extract(self, pairs, layer, bar=bar, **keys)

    def train(
        self,
        task: Task | Table | str | Path,
        layer: int | Iterable[int] | str | None = None,
        *,
        name: str | None = None,
        out: str | Path | None = None,
        **keys: Any,
    ) -> Vector:
        """A vector fitted by gradient to a task's train items, or to a table of pairs of replies.

        A strength of 1 adds it as it was trained. Dev chooses among several `layer`s, or "all";
        `layers` act at once. `keys` are those of `[trained.NAME]`, a study's, and for pairs a
        contrast's. The same call resumes after an interruption, from `out` or from the cache.
        """
        name, tasks, settings = training_study(task, layer, name, keys)
        with self._run([], tasks, None, out, settings, only="trained") as run:
            if name not in (found := run.vectors(name=name)):
                raise UserError(run.value("SELECT message FROM notes WHERE kind = 'not_trained'"))
            [checks] = run.rows("FROM trained_vectors")
            curve = run.rows("FROM training ORDER BY layer, step")
        return replace(found[name], checks=checks | {"training": curve})

    def sweep(
        self,
        vector: Vector | Iterable[Vector],
        task: Task | Iterable[Task],
        strengths: float | Iterable[float] | None = None,
        out: str | Path | None = None,
        **settings: Any,
    ) -> pd.DataFrame:
        """The test score at each strength, and at 0. `settings` are any keys of a study."""
        with self._run(vector, task, strengths, out, settings, only="sweep") as run:
            return run.curves()

    def judge(
        self,
        vectors: Vector | Iterable[Vector],
        task: Task | Iterable[Task],
        strengths: float | Iterable[float] | None = None,
        out: str | Path | None = None,
        **settings: Any,
    ) -> Run:
        """Sweep each vector on each task, try it against its controls, and give it a verdict.

        `settings` are any keys of a study. The run is kept in the folder `out`, or else in the
        cache. Either way, the same call resumes it after an interruption.
        """
        return self._run(vectors, task, strengths, out, settings)

    def _run(
        self,
        vectors: Vector | Iterable[Vector],
        tasks: Task | Iterable[Task],
        strengths: float | Iterable[float] | None,
        out: str | Path | None,
        settings: dict[str, Any],
        only: str | None = None,
    ) -> Run:
        with self._one_call():
            own = self.loaded().settings
            for key in settings.keys() & {*own, "tasks", "vectors", "memory_gb", "max_rows"}:
                raise UserError(
                    f"{key} cannot be set here. Give it to `load`, or write a study file."
                )
            if strengths is not None:
                settings |= {"strengths": _numbers(strengths)}
            keys = own | {"chat_template": self._settings.chat_template} | settings
            study = StudyFile(_listed(Vector, vectors), _listed(Task, tasks), keys).write(out)
            run = studies.run(study, study.parent, model=self, only=only, progress=self.progress)
        for note in run.notes() if self.progress else ():
            say(f"Note: {note}")
        return run

    def _template(self, given: Mapping[str, Any] | None, **others: Any) -> dict[str, Any]:
        """The chat template's arguments for one call, checked along with its other settings."""
        template = self._settings.chat_template | dict(given or {})
        check_template(
            self.card, validate(Settings, others | {"chat_template": template}, "The settings")
        )
        return template

    def _bar(self, title: str, engine: Engine, rows: int) -> Bar:
        return Bar(title, lambda: engine.rows_run, self.progress, rows)


def _listed(sort: type[T], given: T | Iterable[T]) -> list[T]:
    listed = list(given) if isinstance(given, list | tuple | ValuesView | Iterator) else [given]
    for each in listed:
        if not isinstance(each, sort):
            raise UserError(f"Give a reasonscope.{sort.__name__}, not a {type(each).__name__}.")
    return listed  # type: ignore[return-value]


def _numbers(strengths: Any) -> list[float]:
    """One strength or several. They are rounded, as a range's 0 may come out as 1e-17."""
    try:
        several = isinstance(strengths, Iterable) and getattr(strengths, "ndim", None) != 0
        numbers = [round(float(each), 12) for each in (strengths if several else [strengths])]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise UserError(f"A strength must be a finite number, not {strengths!r}.")
    return numbers


def _messages(prompt: Any) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    turns = list(prompt) if isinstance(prompt, Iterable) else []
    if not (
        turns
        and all(
            isinstance(t, Mapping) and isinstance(t.get("content"), str) and "role" in t
            for t in turns
        )
    ):
        raise UserError(
            'give a text, or a list of messages that each have a "role" and a "content".'
        )
    return turns
