"""Stages that need no model, for tests of the runner."""

from reasonscope.errors import UserError
from reasonscope.precompute.runtime.stage import Part, Stage, Unfinished
from reasonscope.store import Results
from reasonscope.study import Study

STUDY = Study(bias={"hosted": [{"model": "never-called"}]})


CALLS = []


def say(text, worker):
    CALLS.append(text)
    if text == "wrong":
        raise UserError("That is wrong.")
    output = {"notes": [{"kind": "toy", "message": text}]}
    return Unfinished(output) if text == "again" else output


def toy(name, *texts, needs=()):
    def plan(study, results):
        yield [Part(say, text) for text in texts]

    return Stage(name, plan, needs, wanted=lambda study: True)


def published(out):
    with Results(out) as results:
        return sorted(results.column("SELECT message FROM notes"))
