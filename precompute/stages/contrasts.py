"""Vectors from contrasting replies, prompts or spans: one for each method, at each layer listed."""

from reasonscope.backend.model import ModelCard
from reasonscope.backend.sae.sources import try_loading
from reasonscope.errors import UserError
from reasonscope.precompute.contrasts.activations import tokenise
from reasonscope.precompute.contrasts.fitting import Recipe, extract, notes, prepare
from reasonscope.precompute.contrasts.held_out import HeldOut
from reasonscope.precompute.methods import Extractor
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, card_of, ready
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import vector_rows


def recipes(study: Study, card: ModelCard) -> dict[str, Recipe]:
    """Each of the study's contrasts by name, read and checked against the model."""
    asking = [
        name for name, each in study.contrasts.items() if each.has_table or each.positive_prompt
    ]
    tasks = load_tasks(study) if any(study.contrasts[name].tasks for name in asking) else {}
    found = {}
    for name, contrast in study.contrasts.items():
        held_out = HeldOut(tasks[task] for task in contrast.tasks if name in asking)
        found[name] = recipe = prepare(study, name, card, held_out)
        if len(recipe.placements) > 1 and not contrast.tasks:
            raise UserError(
                f"contrasts.{name}.layer lists several, but it has no tasks to choose one on. "
                "Add tasks, or write layers to act at all of them."
            )
    return found


def check(study: Study) -> None:
    """Refuse a contrast that does not suit the model."""
    for recipe in recipes(study, card_of(study)).values():
        tokenise(card_of(study), recipe.examples, recipe.pool, recipe.template)


def fetch(study: Study) -> None:
    """Download an SAE for each contrast that uses published ones, to prove access."""
    methods = {m for name, each in study.contrasts.items() for m in each.methods(name).values()}
    if not any(Extractor.named(method).needs_sae for method in methods):
        return  # A recipe reads every table again, which only an SAE makes worthwhile.
    for recipe in recipes(study, card_of(study)).values():
        if recipe.sae and recipe.saes:
            try_loading(recipe.sae, card_of(study), recipe.saes[0].layer, explained=False)


def store_vectors(inputs: tuple[str, Recipe], worker: Worker) -> Output:
    """A contrast's rows of `vectors` and `contrast_checks`. Several layers give candidates."""
    name, recipe = inputs
    vectors = extract(recipe, worker)
    checks = [{"contrast": name, "vector": v.name, **(v.checks or {})} for v in vectors]
    if len(recipe.placements) > 1:
        vectors = [vector.candidate() for vector in vectors]
    return {"vectors": vector_rows(vectors), "contrast_checks": checks}


def plan(study: Study, results: Tables) -> Plan:
    """Yield one round, with a part that makes all of each contrast's vectors."""
    parts = []
    for name, recipe in recipes(study, card_of(study)).items():
        prompts = study.contrasts[name].examples
        examples = [{"vector": each, "prompt": p} for each in recipe.extractors for p in prompts]
        left_out = [{"kind": kind, "message": text} for kind, text in notes(name, recipe.examples)]
        size = len(recipe.examples.positive) + len(recipe.examples.negative)
        parts.append(Part(store_vectors, (name, recipe), study.model, size))
        parts.append(ready({"example_prompts": examples, "notes": left_out}))
    yield parts


STAGE = Stage("contrasts", plan, wanted=lambda study: study.contrasts, check=check, fetch=fetch)
