"""The study file: every setting of a run."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from reasonscope.study.base import ModelName, Name, Section, SteerFrom, Strengths
from reasonscope.study.bias import Bias
from reasonscope.study.circuits import CircuitSettings
from reasonscope.study.core import Contrast, Extraction, Thinking
from reasonscope.study.sae import FeatureSettings, RefineSettings, SaeSettings
from reasonscope.study.scorers import Judge
from reasonscope.study.tasks import TaskSpec
from reasonscope.study.trained import Trained
from reasonscope.study.verdict import VectorFile, VerdictSettings
from reasonscope.vectors import UNSTEERED


class Settings(Section):
    """Which model is used, and how it is asked."""

    model: ModelName | None = Field(None, description="A Hugging Face id or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of that id.")
    layer: int | tuple[int, ...] | None = Field(
        None,
        description="The block whose output is steered, from 0; or several, to choose among on "
        "dev. By default, 40% of the way up.",
    )
    strengths: Strengths = Field(
        (-0.4, -0.2, -0.1, -0.05, 0.05, 0.1, 0.2, 0.4),
        description="Signed shares of the median residual norm.",
    )
    steer_from: SteerFrom = Field("generated", description="The first position that is steered.")
    max_new_tokens: int = Field(512, ge=1, description="The longest reply.")
    samples: int = Field(5, ge=0, description="The k of Sampling@k; 0 for greedy only.")
    temperature: float = Field(0.7, gt=0, description="For sampled replies.")
    top_p: float = Field(1.0, gt=0, le=1, description="For sampled replies.")
    seed: int = Field(0, ge=0, description="Fixes puzzles, splits, samples and controls.")
    limit: int | None = Field(None, ge=1, description="At most this many items in any split.")
    chat_template: dict[str, bool | int | float | str] = Field(
        {}, description="Arguments for the chat template, such as enable_thinking."
    )

    device: str = Field(
        "auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="auto, cpu, mps or cuda[:N]."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The weights' precision."
    )
    memory_gb: float | None = Field(None, gt=0, description="A cap on the engine's memory.")
    max_rows: int | None = Field(None, ge=1, description="A cap on the batch.")
    random_weights: bool = Field(
        False, description="The model's true shape without its weights, for timing only."
    )

    thinking: Thinking = Field(Thinking(), description="For models that think.")

    @property
    def layers(self) -> tuple[int, ...]:
        """The candidates. A stage takes the one in use from `sweep.pairs.steering_layer`."""
        return (self.layer,) if isinstance(self.layer, int) else self.layer or ()

    @field_validator("layer", mode="before")
    @classmethod
    def _layers(cls, value: Any) -> object:
        if value is None:
            return None
        listed = value if isinstance(value, list | tuple) else [value]
        if not (listed and all(type(x) is int and x >= 0 for x in listed)):
            raise ValueError("give a block's number, counted from 0, or a list of them")
        return listed[0] if len(set(listed)) == 1 else tuple(sorted(set(listed)))


class Study(Settings):
    """Those settings, and the sections that say what to compute."""

    tasks: dict[Name, TaskSpec] = Field({}, description="What the model is asked.")
    contrasts: dict[Name, Contrast] = Field({}, description="Vectors from contrasting texts.")
    trained: dict[Name, Trained] = Field({}, description="Vectors that are fitted by gradient.")
    vectors: dict[Name, VectorFile] = Field({}, description="Your own vectors, from files.")
    scorers: dict[Name, Judge] = Field({}, description="Judges, which score replies by a rubric.")
    extraction: Extraction = Field(Extraction(), description="How a task's vector is made.")
    verdict: VerdictSettings = Field(VerdictSettings(), description="The controls of a verdict.")
    sae: SaeSettings = Field(SaeSettings(), description="Which sparse autoencoder is used.")
    refine: RefineSettings = Field(RefineSettings(), description="Joint refinement of vectors.")
    features: FeatureSettings = Field(FeatureSettings(), description="The features steering moves.")
    circuits: CircuitSettings = Field(CircuitSettings(), description="Head patching and spans.")
    bias: Bias | None = Field(None, description="The fixed-bias study.")

    def judge_of(self, task: str) -> Judge | None:
        """Return the judge that a task names as its main scorer, if it names one."""
        return self.scorers.get(self.tasks[task].scorer or "")

    def tasks_of_trained(self, name: str) -> tuple[str, ...]:
        """Return the tasks on which the trained vector of this name is judged."""
        spec = self.trained[name]
        own = self.contrasts[spec.contrast].tasks if spec.contrast else (str(spec.task),)
        return own if spec.tasks is None else spec.tasks

    def _check_pairs(self, name: str, contrast: str) -> None:
        if contrast not in self.contrasts:
            raise ValueError(
                f'trained.{name}.contrast names "{contrast}"; add [contrasts.{contrast}] or '
                "correct the name"
            )
        # Only the questions of a contrast's own tasks are kept out of its pairs.
        for task in set(self.tasks_of_trained(name)) - set(self.contrasts[contrast].tasks):
            raise ValueError(f'trained.{name} is judged on "{task}"; add that to its contrast too')

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [*self.tasks, *self.contrasts, *self.trained, *self.vectors]
        if not (names or self.bias):
            raise ValueError("there is nothing to do; add a [tasks.NAME] or [bias] section")
        has_others = self.bias and (self.bias.hosted or self.bias.models)
        if self.model is None and (names or not has_others):
            raise ValueError('add a model, such as model = "HuggingFaceTB/SmolLM2-135M-Instruct"')
        for name, contrast in self.contrasts.items():
            names += contrast.methods(name).keys() - {name}
        for name in names:
            if name == UNSTEERED or names.count(name) > 1:
                raise ValueError(f'the name "{name}" is taken; rename that section')
        named = {f"contrasts.{name}.tasks": each.tasks for name, each in self.contrasts.items()}
        named |= {f"vectors.{name}.tasks": each.tasks or () for name, each in self.vectors.items()}
        for name, trained in self.trained.items():
            named[f"trained.{name}.task"] = (trained.task,) if trained.task else ()
            named[f"trained.{name}.tasks"] = trained.tasks or ()
        named["verdict.cost_task"] = (self.verdict.cost_task,) if self.verdict.cost_task else ()
        for key, tasks in named.items():
            for task in set(tasks) - set(self.tasks):
                raise ValueError(f'{key} names "{task}"; add [tasks.{task}] or correct the name')
        for name, trained in self.trained.items():
            if trained.contrast:
                self._check_pairs(name, trained.contrast)
        for name, spec in self.tasks.items():
            if spec.readout == "likelihood" and (spec.scores or self.judge_of(name)):
                raise ValueError(
                    f"tasks.{name} is a likelihood task, which writes no reply to score; remove "
                    f"{'scores' if spec.scores else 'scorer'} or readout"
                )
        return self
