"""Explanations of SAE features from Neuronpedia, batched and cached. Failures are not cached."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel, TypeAdapter, ValidationError, model_validator

from reasonscope.clients.web import JsonClient, RequestFailed
from reasonscope.disk.cache import open_cache
from reasonscope.errors import UserError

PUBLIC_URL = "https://www.neuronpedia.org"
BATCH = 100
EXAMPLES = 5
MISMATCH = "neuronpedia_mismatch"  # the kind of a run's note on an id that is another SAE's
PROBES = 16  # features asked for at each edge of an SAE, as a few may be absent by chance
DAY = 24 * 3600
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
SAE_ID = re.compile(rf"{_NAME}/{_NAME}")
_FEATURE_PATH = re.compile(rf"/?(?:api/feature/)?({SAE_ID.pattern})/([0-9]{{1,9}})/?")


class FeatureId(NamedTuple):
    """`sae` is "model/source", and names the model that the SAE was trained on."""

    sae: str
    feature: int

    def __str__(self) -> str:
        return f"{self.sae}/{self.feature}"


class Listing(NamedTuple):
    """An SAE that claims a Neuronpedia id. A copied or retrained SAE may claim it wrongly."""

    id: str
    width: int
    blocks: frozenset[int]  # the one whose output it reads, and the one that its hook names

    @classmethod
    def of(cls, sae: Mapping[str, Any]) -> "Listing | None":
        """From a row of `saes`. None if it claims no id."""
        if not SAE_ID.fullmatch(sae["neuronpedia"] or ""):
            return None
        hook = json.loads(sae["config"]).get("metadata", {}).get("hook_name") or ""
        blocks = frozenset([sae["layer"], *map(int, re.findall(r"\d+", hook))])
        return cls(sae["neuronpedia"], sae["width"], blocks)

    def edges(self) -> list[FeatureId]:
        """Its first and last features, and those just past its end."""
        indices = {*range(PROBES), *range(max(0, self.width - PROBES), self.width + PROBES)}
        return [FeatureId(self.id, index) for index in sorted(indices)]

    def may_end_at(self, last: int) -> bool:
        """Whether an id whose highest known feature is `last` has this SAE's width."""
        return self.width - PROBES <= last < self.width


class Example(BaseModel):
    """A text on which a feature fires, with its activation at each token."""

    tokens: list[str]
    values: list[float]


class Feature(BaseModel):
    """What Neuronpedia says of a feature. Any list may be empty."""

    explanations: list[str]
    promoted: list[str]
    suppressed: list[str]
    density: float | None
    examples: list[Example]


class _Reply(BaseModel):
    """A part of Neuronpedia's answer, in which any field or entry of a list may be null."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: [each for each in value if each is not None] if isinstance(value, list) else value
            for key, value in data.items()
            if value is not None
        }


class _Score(_Reply):
    value: float = float("-inf")


class _Explanation(_Reply):
    description: str = ""
    scores: list[_Score] = []


class _Activation(BaseModel):
    tokens: list[str | None] | None = None
    values: list[float | None] | None = None

    def example(self) -> Example | None:
        if not (self.tokens and self.values and len(self.tokens) == len(self.values)):
            return None
        tokens = _readable([token or "" for token in self.tokens])
        return Example(tokens=tokens, values=[value or 0.0 for value in self.values])


class _Identified(_Reply):
    modelId: str
    layer: str
    index: int

    @property
    def id(self) -> FeatureId:
        return FeatureId(f"{self.modelId}/{self.layer}", self.index)


class _Match(_Identified):
    description: str = ""


class _Matches(_Reply):
    results: list[_Match]


class _Record(_Identified):
    explanations: list[_Explanation] = []
    pos_str: list[str] = []
    neg_str: list[str] = []
    frac_nonzero: float | None = None
    activations: list[_Activation] = []

    def feature(self) -> Feature:
        best_first = sorted(
            self.explanations,
            key=lambda one: -max((score.value for score in one.scores), default=float("-inf")),
        )
        texts = dict.fromkeys(one.description.strip() for one in best_first)
        return Feature(
            explanations=[text for text in texts if text],
            promoted=_readable(self.pos_str),
            suppressed=_readable(self.neg_str),
            density=self.frac_nonzero,
            examples=[found for one in self.activations[:EXAMPLES] if (found := one.example())],
        )


def _readable(tokens: list[str]) -> list[str]:
    return [token.translate(str.maketrans("▁ĠĊ", "  \n")) for token in tokens]


class Neuronpedia:
    """The server is REASONSCOPE_NEURONPEDIA_URL, else the public one: no file can choose it."""

    def __init__(self, deadline: float = 20.0, backoff: float = 0.5) -> None:
        self.url = (os.environ.get("REASONSCOPE_NEURONPEDIA_URL") or PUBLIC_URL).rstrip("/")
        self._client = JsonClient(
            self.url, timeout=deadline / 2, deadline=deadline, retries=2, backoff=backoff
        )
        self._cache = open_cache("neuronpedia")

    def link(self, id: FeatureId, embed: bool = False) -> str:
        """The feature's page, or with `embed` the address for an iframe."""
        return f"{self.url}/{self.parse(str(id))}" + ("?embed=true" if embed else "")

    def parse(self, text: str) -> FeatureId:
        """Reads "model/source/index", or a link to a feature. A link's host is never contacted."""
        hosts = "|".join(re.escape(urlsplit(url).netloc) for url in (self.url, PUBLIC_URL))
        path = re.sub(rf"^(?:https?://)?(?:{hosts}|neuronpedia\.org)/|[?#].*", "", text.strip())
        if not (match := _FEATURE_PATH.fullmatch(path)):
            raise UserError(
                "That is not a Neuronpedia feature: paste its link, or write model/source/index, "
                "as in gemma-2-9b/14-gemmascope-res-16k/123."
            )
        return FeatureId(match[1], int(match[2]))

    def cached(self, ids: Iterable[FeatureId]) -> dict[FeatureId, Feature]:
        """Those that were fetched before. Never touches the network."""
        found = {id: self._read("brief", id) for id in ids}
        return {id: feature for id, feature in found.items() if feature}

    def fetch(self, ids: Iterable[FeatureId]) -> tuple[dict[FeatureId, Feature], str | None]:
        """The features that Neuronpedia has, and a sentence if a failure cut the work short."""
        wanted = list(dict.fromkeys(ids))
        found = self.cached(wanted)
        missing = [id for id in wanted if id not in found and SAE_ID.fullmatch(id.sae)]
        for start in range(0, len(missing), BATCH):
            batch = missing[start : start + BATCH]
            try:
                body = self._client.request("POST", "/api/features", list(map(_query, batch)))
                replies = TypeAdapter(list[_Record]).validate_python(body)
            except (RequestFailed, ValidationError) as error:
                return found, self._problem(error)
            # Unknown features are left out and the order ignores the SAE, so match whole ids.
            found |= {one.id: self._keep("brief", one) for one in replies if one.id in batch}
        return found, None

    def mismatch(self, sae: Listing) -> str | None:
        """A sentence if the id is known to be another SAE's. Never touches the network."""
        named, last = re.match(r"\d+(?=-)", sae.id.split("/")[1]), self._last_feature(sae)
        if named and int(named[0]) not in sae.blocks:
            why = f"it is of layer {named[0]}, and this SAE reads layer {min(sae.blocks)}"
        elif last is not None and not sae.may_end_at(last):
            amount = "more" if last >= sae.width else "fewer"
            why = f"it has {amount} than this SAE's {sae.width:,} features"
        else:
            return None
        return f"The Neuronpedia id {sae.id} is another SAE's: {why}."

    def vouches_for(self, sae: Listing) -> bool:
        """Whether a check has shown that the id fits. Never touches the network."""
        return self._last_feature(sae) is not None and not self.mismatch(sae)

    def check(self, sae: Listing) -> str | None:
        """Asks where the id's features end. Gives a sentence unless the id is shown to fit."""
        if self._last_feature(sae) is None and not self.mismatch(sae):
            found, problem = self.fetch(sae.edges())
            if problem or not found:
                return problem or f"Neuronpedia does not list {sae.id}."
            last = max(id.feature for id in found)
            lifetime = 90 * DAY if sae.may_end_at(last) else DAY  # an upload may be under way
            self._cache.set([self.url, "last", sae.id, sae.width], last, expire=lifetime)
        return self.mismatch(sae)

    def explain(
        self, sae: Listing, features: Iterable[int]
    ) -> tuple[dict[FeatureId, Feature], str | None]:
        """As `fetch`, but nothing is given unless the SAE is shown to fit its id."""
        if problem := self.check(sae):
            return {}, problem
        return self.fetch(FeatureId(sae.id, int(feature)) for feature in features)

    def _last_feature(self, sae: Listing) -> int | None:
        return self._cache.get([self.url, "last", sae.id, sae.width])

    def look_up(self, id: FeatureId) -> Feature:
        """One feature, with more examples and its best-scored explanation first."""
        if feature := self._read("full", id):
            return feature
        unknown = UserError(f"Neuronpedia has no feature {id}: check the model, source and index.")
        try:
            body = self._client.request("GET", f"/api/feature/{self.parse(str(id))}")
            reply = None if body is None else _Record.model_validate(body)
        except (RequestFailed, ValidationError) as error:
            if isinstance(error, RequestFailed) and error.status == 404:
                raise unknown from None
            raise UserError(self._problem(error)) from None
        if reply is None or reply.id != id:
            raise unknown
        return self._keep("full", reply)

    def search(self, query: str, saes: Sequence[str]) -> dict[FeatureId, str]:
        """The explanations that are nearest in meaning to a query, by feature, the best first.

        `saes` are ids of one model. Answers are kept for a day, as only 200 searches an hour are
        allowed.
        """
        if len(query := " ".join(query.split())[:500]) < 3:
            raise UserError("Neuronpedia searches for three characters or more.")
        key = [self.url, "search", query, list(saes)]
        if (matches := self._cache.get(key)) is None:
            sources = [sae.split("/")[1] for sae in saes]
            body = {"modelId": saes[0].split("/")[0], "layers": sources, "query": query}
            try:
                reply = self._client.request("POST", "/api/explanation/search", body)
                matches = [[*m.id, m.description] for m in _Matches.model_validate(reply).results]
            except (RequestFailed, ValidationError) as error:
                raise UserError(self._problem(error)) from None
            self._cache.set(key, matches, expire=DAY)
        found: dict[FeatureId, str] = {}
        for sae, index, description in matches:  # a feature comes once for each explanation
            if sae in saes and index >= 0:
                found.setdefault(FeatureId(sae, index), description.strip())
        return found

    def _read(self, detail: str, id: FeatureId) -> Feature | None:
        entry = self._cache.get([self.url, detail, *id])
        return None if entry is None else Feature.model_validate(entry)

    def _keep(self, detail: str, reply: _Record) -> Feature:
        feature = reply.feature()
        lifetime = 90 * DAY if feature.explanations else DAY  # someone may yet explain it
        self._cache.set([self.url, detail, *reply.id], feature.model_dump(), expire=lifetime)
        return feature

    def _problem(self, error: Exception) -> str:
        reason = error if isinstance(error, RequestFailed) else "answered in an unknown format"
        return f"Neuronpedia {reason}: try again later, or set REASONSCOPE_NEURONPEDIA_URL."


def _query(id: FeatureId) -> dict[str, Any]:
    model, source = id.sae.split("/")
    return {"modelId": model, "layer": source, "index": id.feature, "maxActsToReturn": 1}
