"""A job as users write it: the same in a file, in Python and over HTTP."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from netlathe.plan import Augmentation, HubName, Plan, Recipe, SampleImages, StrictModel
from netlathe.target import Target

Operation = Literal[
    "stretch", "narrow", "split", "drop", "invert", "volterra", "resize", "quantize"
]
TaskName = Literal["classification", "multilabel", "segmentation", "detection"]
Metric = Literal["top1", "balanced_accuracy", "map", "miou", "map50"]
ImageSize = Annotated[int, Field(ge=8, le=1024)]
Cost = Literal["latency", "params", "macs"]
Reference = Annotated[str, Field(min_length=1, max_length=2000, pattern=r"^[^\x00]+$")]
ClassMinimums = Annotated[
    dict[str, Annotated[float, Field(ge=0, le=1)]], Field(description="By label, on validation")
]
MIN_DEFAULT_CANDIDATES, MAX_DEFAULT_CANDIDATES = 3, 6
_COST_REDUCING_OPERATIONS = {"narrow", "split", "drop", "invert", "resize"}
RESERVED_PLAN_NAMES, MAX_PLAN_NAME_LENGTH = re.compile(r"control|.*-seed-\d+|stock-\d+"), 40


class Goal(StrictModel):
    """Which point of the Pareto frontier to search for and recommend."""

    minimize: Cost = "latency"
    max_accuracy_drop: float = Field(0.01, ge=0, lt=1, description="A fraction: 0.01 is one point")
    maximize: Literal["accuracy"] | None = Field(None, description="In place of the two above")
    max_latency_ms: float | None = Field(None, gt=0)
    max_params: int | None = Field(None, gt=0)
    max_macs: int | None = Field(None, gt=0)
    min_recall: ClassMinimums = Field(default_factory=dict)
    min_precision: ClassMinimums = Field(default_factory=dict)

    @property
    def constrained_labels(self) -> list[str]:
        """The labels that have a minimum recall or precision."""
        return [*(self.min_recall | self.min_precision)]

    @property
    def caps(self) -> dict[Cost, float]:
        """The upper limit of each cost that has one."""
        caps = (self.max_latency_ms, self.max_params, self.max_macs)
        return {cost: cap for cost, cap in zip(get_args(Cost), caps, strict=True) if cap}


class Budget(StrictModel):
    """A job's time limit and number of candidates."""

    minutes: float = Field(10, gt=0, le=10_080, description="The sum of the steps' run times")
    candidates: int | None = Field(
        None, ge=1, le=100, description="By default 3 to 6, as the minutes allow"
    )

    @property
    def max_candidates(self) -> int:
        """The maximum number of candidates. Each has an overhead, so a short job has fewer."""
        default_count = max(round(1.5 * self.minutes), MIN_DEFAULT_CANDIDATES)
        return self.candidates or min(default_count, MAX_DEFAULT_CANDIDATES)


class Training(StrictModel):
    """The training options of all of a job's models."""

    disturb_label: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = "auto"
    volterra: bool | Literal["auto"] = "auto"
    stretch_split: bool | Literal["auto"] = Field("auto", description="The paper's plan, on top")
    augmentation: Literal["auto"] | tuple[Augmentation, ...] = "auto"
    from_scratch: bool = Field(False, description="Train candidates from random weights")
    max_epochs: int = Field(300, ge=1, description="Training ends here even with time to spare")
    baseline: Recipe = Recipe()
    teacher_views: int | None = Field(
        None,
        ge=1,
        le=10**7,
        description="How many augmented views to cache the teacher's outputs for",
    )
    sample_images: SampleImages | None = Field(
        None, description="The sample size of the baseline's statistics; by default, by its speed"
    )


class PreprocessingChanges(StrictModel):
    """Overrides of the preprocessing that the source model states or is assumed to have."""

    mean: tuple[float, ...] | None = Field(None, min_length=1, max_length=3)
    std: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(None, min_length=1, max_length=3)
    crop_pct: float | None = Field(None, gt=0.1, le=1)
    crop_mode: Literal["squash", "center", "border"] | None = None
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos"] | None = None


class JobSpec(StrictModel):
    """A job's inputs and options. Only `model` and `dataset` are required."""

    model: Reference = Field(examples=["timm:resnet18.a1_in1k"])
    dataset: Reference = Field(examples=["sample:digits"])
    holdout_dataset: Reference | None = Field(
        None, description="Images that the model was not trained on, for validation and test"
    )
    assume_no_train_overlap: bool = Field(
        False, description="The model was not trained on any image of the dataset"
    )
    arch: Reference | None = Field(None, description="The architecture of a bare checkpoint")
    task: TaskName | None = None
    metric: Metric | None = None
    image_size: ImageSize | tuple[ImageSize, ImageSize] | None = Field(
        None, description="Or height and width"
    )
    preprocessing: PreprocessingChanges = PreprocessingChanges()
    group_by: Reference | None = Field(
        None, description="A manifest column or file-name pattern: each group stays in one split"
    )
    label_column: Reference | Annotated[tuple[Reference, ...], Field(max_length=10_000)] | None = (
        Field(None, description="A manifest's column of labels, or several, where it is unclear")
    )
    ignore_index: int | None = Field(
        None, ge=0, le=65_535, description="The value in masks that is no class; 255 by default"
    )
    seed: int = Field(0, ge=0, lt=2**31)
    goal: Goal | None = None
    target: Target = Target()
    budget: Budget = Budget()
    strategy: Literal["search", "separation"] = "search"
    operations: tuple[Operation, ...] = Field(get_args(Operation), min_length=1)
    fence: tuple[Reference, ...] = Field(
        (), max_length=100, description="Layers whose shape stays, by name; * stands for any text"
    )
    training: Training = Training()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    plans: tuple[Plan, ...] = Field((), max_length=100, description="Built instead of a search")
    recipe: Recipe | None = Field(None, description="For every plan, and an unchanged control")
    seeds: int = Field(1, ge=1, le=20, description="How often each plan and the control are run")
    compare_with: tuple[HubName, ...] = Field(
        (), max_length=10, description="Stock models to fine-tune and put on the same frontier"
    )

    @property
    def has_control(self) -> bool:
        """Whether the job trains a control for its plans: it sets `recipe`, or several `seeds`."""
        return self.recipe is not None or self.seeds > 1

    @property
    def searches(self) -> bool:
        """Whether the `search` strategy proposes the plans, with an operation that reduces cost."""
        reduces_cost = not _COST_REDUCING_OPERATIONS.isdisjoint(self.operations)
        return self.strategy == "search" and reduces_cost and not self.plans

    @property
    def tries_options(self) -> bool:
        """Whether a training option is left at `auto`, to be decided by a short trial."""
        options = self.training.disturb_label, self.training.volterra, self.training.stretch_split
        return "auto" in options and not (self.plans or self.recipe)

    @property
    def adds_int8_models(self) -> bool:
        """Whether the job adds int8 models to the candidates that its strategy proposes."""
        return "quantize" in self.operations and self.target.supports_int8 and not self.plans

    @property
    def candidate_count(self) -> int:
        """The requested number of candidates, without the int8 models that a search adds."""
        plans = len(self.plans) or self.budget.max_candidates
        return (plans + self.has_control) * self.seeds + len(self.compare_with)

    def extend(
        self, minutes: float, goal: Goal | None = None, candidates: int | None = None
    ) -> "JobSpec":
        """Return the spec of a job that searches on from this job's models, for `minutes` more."""
        changes = {
            "budget": {"minutes": minutes, "candidates": candidates},
            "goal": goal or self.goal,
            "training": self.training.model_copy(update={"teacher_views": None}),
        }
        inherited = self.model_dump(
            exclude={"strategy", "plans", "recipe", "seeds", "compare_with"}
        )
        return JobSpec.model_validate(inherited | changes)

    @model_validator(mode="after")
    def _check_holdout_options(self) -> Self:
        if self.holdout_dataset and self.assume_no_train_overlap:
            raise ValueError(
                "holdout_dataset and assume_no_train_overlap exclude each other: set only one"
            )
        return self

    @model_validator(mode="after")
    def _check_control(self) -> Self:
        if self.has_control and not self.plans and self.strategy == "search":
            raise ValueError("recipe and seeds do not suit a search: give plans, or separation")
        if self.has_control and (self.recipe is None or self.recipe.epochs is None):
            raise ValueError(
                "a control is trained with the same recipe for fixed epochs: give recipe.epochs"
            )
        if not (self.has_control or self.compare_with):
            return self
        for plan in self.plans:
            if RESERVED_PLAN_NAMES.fullmatch(plan.name) or len(plan.name) > MAX_PLAN_NAME_LENGTH:
                raise ValueError(
                    f"the plan name {plan.name!r} is over {MAX_PLAN_NAME_LENGTH} characters, or "
                    "reserved (control, NAME-seed-1, stock-1): choose another"
                )
        return self

    @model_validator(mode="after")
    def _check_target_supports_plans(self) -> Self:
        if not self.target.supports_int8 and any(plan.quantizes for plan in self.plans):
            raise ValueError(
                "int8 is for ONNX Runtime: leave quantize out where the target is cuda"
            )
        return self

    @field_validator("plans")
    @classmethod
    def _check_plan_lineage(cls, plans: tuple[Plan, ...]) -> tuple[Plan, ...]:
        known_names = {"baseline"}
        stock_names = {plan.name for plan in plans if plan.stock}
        for plan in plans:
            if plan.name in known_names:
                raise ValueError(f"the name {plan.name!r} is taken: give each plan its own")
            if plan.parent not in known_names:
                raise ValueError(f"{plan.name!r} has no parent {plan.parent!r} listed before it")
            if (plan.stock and plan.edits) or (plan.parent in stock_names and not plan.quantizes):
                raise ValueError(f"{plan.name!r} edits a stock model: make that the job's model")
            if plan.quantizes and len(plan.edits) > 1:
                raise ValueError(f"{plan.name!r} must only quantize: make the rest its parent")
            if any(other.name == plan.parent and other.quantizes for other in plans):
                raise ValueError(f"{plan.name!r} has an int8 parent: start from the float model")
            known_names.add(plan.name)
        return plans


class Limits(StrictModel):
    """The limits on a job's inputs. A job that exceeds one is refused before any training."""

    unpacked_bytes: int = 100 * 2**30
    images: int = 2_000_000
    image_pixels: int = 100_000_000
    model_params: int = 500_000_000  # in float32, about the 2 GiB that one ONNX file holds
    # Resolved paths to which every file that the job reads is confined. None allows any path.
    allowed_roots: tuple[Path, ...] | None = None
