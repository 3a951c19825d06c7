"""What makes a run besides its settings: weights, precision and code. Every key holds them."""

import json
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reasonscope import __version__, schema
from reasonscope.backend.engine import load_engine
from reasonscope.backend.model import read_card, resolve_precision
from reasonscope.disk.fingerprint import Name, fingerprint, is_ours, name_of
from reasonscope.disk.live_fingerprint import live_fingerprint
from reasonscope.disk.weights import identify_all
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.loaded import lent
from reasonscope.precompute.runtime.ownership import MadeWith
from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of, digest
from reasonscope.study import Study

LIBRARIES = ("torch", "transformers", "sae-lens", "duckdb", "numpy", "scipy", "scikit-learn")
# Fingerprints stop at Worker. It refers to the whole runner, which changes no part's output.
RUNNER = frozenset({name_of(Worker)})
_MODEL_CODE = frozenset({name_of(load_engine), name_of(read_card)})


def code_of(part: Part) -> frozenset[Name]:
    """Return the definitions at which a part's code begins, apart from the code in its inputs."""
    return frozenset({name_of(part.work), *(_MODEL_CODE if part.model else ())})


def precision_here(study: Study) -> str:
    """Return the dtype in which this machine runs all of a study's models."""
    cards = (card_of(study, model) for model in local_models(study))
    return resolve_precision(cards, study.device, study.dtype)


def ask_precision(_: None, worker: Worker) -> str:
    """Return the dtype that a worker would use. With Ray, its device may not be the driver's."""
    return precision_here(worker.study)


def _identify(
    study: Study, model: str, say: Callable[[str], object] = lambda _: None
) -> str | None:
    loaded = lent(study, model)
    return loaded.weights if loaded else identify_all(card_of(study, model).checkpoints, say)


def local_models(study: Study) -> list[str]:
    """Return the names of the models whose weights the study loads."""
    names = [study.model, *(study.bias.models if study.bias else ())]
    return [name for name in dict.fromkeys(names) if name]


class Provenance:
    """Makes the keys of one run's parts, and records what its results were made with.

    `precision` is the workers' dtype. `say` is given a message before a long wait.
    """

    def __init__(self, study: Study, precision: str, say: Callable[[str], object]) -> None:
        self.study, self.precision = study, precision
        self._weights = cache(lambda model: _identify(study, model, say))
        self._roots: set[Name] = set()
        # By id, as a callable need not be hashable. It is kept too, so that its id stays its own.
        self._hashed: dict[int, tuple[str, Any]] = {}

    def _hash_code(self, code: Any) -> str:
        """Hash a callable once in a run, since it may read a large global or fill a cache."""
        if id(code) not in self._hashed:
            found, roots = live_fingerprint(code, RUNNER)
            self._hashed[id(code)] = found, code
            self._roots |= roots
        return self._hashed[id(code)][0]

    def key(self, part: Part) -> str:
        """A hash of all that the part's output depends on."""
        inputs = digest(part.files, part.inputs, hash_code=self._hash_code)
        roots = code_of(part)
        self._roots |= roots
        model = None
        if part.model:
            model = part.model, self._weights(part.model), self.precision, self.study.random_weights
        return digest(part.work.__name__, fingerprint(roots, RUNNER), model, inputs)

    def checked(self, part: Part) -> Part:
        """The same part, which fails if the machine that runs it is not what its key says."""
        roots = frozenset(name for name in code_of(part) | self._roots if is_ours(name[0]))
        identity = self._weights(part.model) if part.model else None
        expected = roots, fingerprint(roots, RUNNER), part.model, identity, self.precision
        return replace(part, work=_Checked(part.work, *expected))

    def made_with(self) -> MadeWith:
        """Return what the keys so far depend on, which a later run gives to `changes`."""
        roots = frozenset(self._roots)
        return MadeWith(
            roots=roots,
            code=fingerprint(roots, RUNNER),
            weights={model: self._weights(model) for model in local_models(self.study)},
            precision=self.precision,
        )

    def changes(self, then: MadeWith) -> list[str]:
        """A sentence for each thing that has changed since, though the study did not ask for it."""
        found = []
        if then.code != fingerprint(then.roots, RUNNER):
            found.append("Reasonscope or a library has changed since these results were made")
        for model in local_models(self.study):
            if model in then.weights and then.weights[model] != self._weights(model):
                found.append(f"The weights, config or tokenizer of {model} have changed")
        was, now = then.precision, self.precision
        if self.study.dtype == "auto" and then.weights and now not in (was, "auto"):
            found.append(
                f'These results are in {was}, but dtype = "auto" means {now} here (set dtype = '
                f'"{was}" to go on with them)'
            )
        return found

    def describe(self, source: str, out: Path, hardware: Iterable[str]) -> Output:
        """Return the tables `run` and `models`, for the study file `source` run into `out`."""
        study = self.study
        command = ["reasonscope", "run", source, "--out", str(out)]
        if study.limit:
            command += ["--limit", str(study.limit)]
        about = {
            "format": schema.FORMAT,
            "name": Path(source).name.removesuffix(".toml"),
            "random_weights": study.random_weights,
            "study": study.model_dump_json(),
            "command": shlex.join(command),
            "libraries": _libraries(),
            "hardware": "; ".join(sorted(set(hardware))),
            "published": datetime.now(UTC).replace(tzinfo=None),
        }
        if study.model:
            card = card_of(study)
            about |= {
                "model": study.model,
                "revision": card.revision,
                "model_type": card.config.model_type,
                "n_layers": card.n_layers,
                "d_model": card.d_model,
            }
        models = [
            {"model": model, "weights": self._weights(model), "dtype": self.precision}
            for model in local_models(study)
        ]
        return {"run": [about], "models": models}


@dataclass(frozen=True)
class _Checked:
    """A part's work, wrapped in checks that the machine is the one that its key describes.

    A Ray worker may differ from the driver, and weights may change during a run.
    """

    work: Callable[[Any, Worker], Any]
    roots: frozenset[Name]
    code: str
    model: str | None
    weights: str | None
    precision: str

    @property
    def __name__(self) -> str:
        return self.work.__name__  # it chooses the job's queue

    def __call__(self, inputs: Any, worker: Worker) -> Any:
        if fingerprint(self.roots, RUNNER) != self.code:
            raise UserError(
                "A worker has another version of Reasonscope or of a library than the driver. "
                "Install the same versions on every node."
            )
        if self.model and (found := ask_precision(None, worker)) != self.precision:
            raise UserError(
                f'dtype = "auto" means {self.precision} on one worker and {found} on another. '
                "Name one dtype in the study."
            )
        output = self.work(inputs, worker)
        if self.model and _identify(worker.study, self.model) != self.weights:
            raise UserError(
                f"The files of {self.model} changed during the run, or differ on a worker. Run "
                "again once they are settled and the same on every node."
            )
        return output


@cache
def _libraries() -> str:
    return json.dumps({"reasonscope": __version__} | {name: version(name) for name in LIBRARIES})
