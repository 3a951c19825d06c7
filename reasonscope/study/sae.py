"""Settings for sparse autoencoders, the refinement that uses them, and the feature analysis."""

from typing import Self

from pydantic import Field, NonNegativeFloat, model_validator

from reasonscope.study.base import Section, StudyPath

PAPER_WEIGHTS = (0.1, 0.01)  # Wang and Lei's, of the complementary and the subspace loss


class SaeSettings(Section):
    """With no source named: the model's published SAE if we know of one, else one trained here."""

    release: str | None = Field(None, description="A SAELens release, such as llama_scope_lxr_8x.")
    id: str | None = Field(None, description="The SAE within it; {layer} stands for the layer.")
    folder: StudyPath | None = Field(
        None, description="A folder that SAELens saved; {layer} stands for the layer."
    )
    train: bool = Field(False, description="Train one even where one is published.")
    expansion: int = Field(4, ge=1, description="Training: features per hidden dimension.")
    active: int = Field(64, ge=1, description="Training: features active at each token.")
    tokens: int = Field(2_000_000, ge=1, description="Training: at most this many reply tokens.")
    epochs: int = Field(10, ge=1, description="Training: passes over those tokens.")
    min_explained_variance: float = Field(
        0.25, le=1, description="An SAE that explains less of this run's activations is not used."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.release is None) != (self.id is None):
            raise ValueError("give both release and id, or neither")
        if (self.release is not None) + (self.folder is not None) + self.train > 1:
            raise ValueError("give only one of release, folder and train")
        return self


class RefineSettings(Section):
    """Joint refinement of two or more tasks' probes."""

    enabled: bool = Field(True, description="Refine, given two or more tasks with a vector.")
    complementary_weight: NonNegativeFloat | None = Field(
        None,
        description="Weight of the loss that draws the vectors together. With neither weight "
        "given, dev chooses both; with only the other, this is the paper's 0.1.",
    )
    subspace_weight: NonNegativeFloat | None = Field(
        None,
        description="Weight of the loss that holds each vector in its SAE subspace. With only the "
        "other weight given, this is the paper's 0.01.",
    )
    quantile: float = Field(
        0.9, ge=0, lt=1, description="Quantile of the success-to-failure ratio that features reach."
    )
    max_features: int | None = Field(
        None,
        ge=1,
        description="Most features in a subspace. Default: 3000/4096 of the hidden size.",
    )
    complementary_grid: tuple[NonNegativeFloat, ...] = Field(
        (0.01, 0.1, 1.0), description="Complementary weights of the sensitivity grid; [] for none."
    )
    subspace_grid: tuple[NonNegativeFloat, ...] = Field(
        (0.001, 0.01, 0.1), description="Subspace weights of the sensitivity grid."
    )
    transfer: bool = Field(True, description="Try every task's vectors on every other task.")
    own_strength: bool = Field(
        True,
        description="Ablations, grid and transfer choose their own strengths on dev. If false, "
        "variants take the complementary vector's, and transfer the one from a vector's own task.",
    )
    items: int | None = Field(
        None, ge=1, description="Items of a split for ablations, grid and transfer. Default: all."
    )

    @property
    def given_weights(self) -> tuple[float, float] | None:
        """The complementary and the subspace weight, or None if dev is to choose them."""
        complementary, subspace = self.complementary_weight, self.subspace_weight
        if complementary is None and subspace is None:
            return None
        return (
            PAPER_WEIGHTS[0] if complementary is None else complementary,
            PAPER_WEIGHTS[1] if subspace is None else subspace,
        )


class FeatureSettings(Section):
    """Which SAE features steering moves."""

    enabled: bool = Field(True, description="Run the feature analysis, which may train an SAE.")
    layer: int | None = Field(
        None, ge=0, description="The layer analysed. Default: one above where the vectors act."
    )
    items: int = Field(1000, ge=1, description="At most this many test items of each task.")
