"""The published SAEs that a client may ask the backend to download for its model."""

import re

from reasonscope.backend.model import ModelCard
from reasonscope.backend.sae import SaeInfo, describe_published
from reasonscope.study.published import short_name

# Neuronpedia's sources that read the residual stream. Wider ones are many gigabytes each.
_SOURCE = re.compile(
    r".+/\d+-(gemmascope(-2)?-res-(16|32|65)k|llamascope(-\w+)*-res-32k|resid-post-(aa|gf)"
    r"|res-(jb|jh|sm))"
)


def listed(model: str) -> dict[str, str]:
    """SAELens' "release:id" by Neuronpedia's id, for the SAEs of a model or of its base model."""
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    own = short_name(model)
    names = {own, re.sub("-(it|instruct)$", "", own)}
    return {
        source: f"{release.release}:{sae_id}"
        for release in get_pretrained_saes_directory().values()
        if re.sub("-(pt|small)$", "", short_name(release.model)) in names
        for sae_id, source in release.neuronpedia_id.items()
        if _SOURCE.fullmatch(source or "")
    }


def describe(name: str, card: ModelCard) -> SaeInfo | None:
    """The listed SAE with this "release:id" or Neuronpedia id. Any other name fetches nothing."""
    saes = listed(card.name)
    if (name := saes.get(name, name)) not in saes.values():
        return None
    release, sae_id = name.split(":", 1)
    return describe_published(release, sae_id, card)
