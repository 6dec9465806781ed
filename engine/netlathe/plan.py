"""Plans and recipes: the edits to a network, and its training settings. Plain data."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from netlathe.references import HUB_MODEL_PATTERN

Augmentation = Literal["mirror", "flip", "transpose", "shift", "zoom"]
PlanName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,47}$")]
MIN_SAMPLE_IMAGES, MAX_SAMPLE_IMAGES = 64, 1024
SampleImages = Annotated[int, Field(ge=MIN_SAMPLE_IMAGES, le=MAX_SAMPLE_IMAGES)]
# A hub reference only: a plan cannot name a file.
HubName = Annotated[str, Field(max_length=200, pattern=HUB_MODEL_PATTERN)]


class StrictModel(BaseModel):
    """The base of user-written models: an unknown field is an error, never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        for name in raw_value:
            if name not in cls.model_fields:
                matches = get_close_matches(str(name), cls.model_fields, n=1)
                field_names = ", ".join(cls.model_fields)
                hint = (
                    f"did you mean {matches[0]!r}?" if matches else f"the fields are {field_names}"
                )
                raise ValueError(f"unknown field {name!r}: {hint}")
        return raw_value


class Stretch(StrictModel):
    """Widening: multiply a layer's output channels, and all that are coupled to them."""

    op: Literal["stretch"] = "stretch"
    layer: str
    factor: float = Field(gt=1, le=8)


class Narrow(StrictModel):
    """Pruning: keep a layer's most important output channels, and those coupled to them.

    With `window`, crop its kernel to that size.
    """

    op: Literal["narrow"] = "narrow"
    layer: str
    channels: int | None = Field(None, ge=1)
    window: int | None = Field(
        None, ge=1, description="The kernel size to crop an ungrouped convolution to"
    )

    @model_validator(mode="after")
    def _check_has_target(self) -> Self:
        if self.channels is None and self.window is None:
            raise ValueError("narrow needs channels, window or both")
        return self


class Split(StrictModel):
    """Make an ungrouped convolution a grouped one."""

    op: Literal["split"] = "split"
    layer: str
    groups: int = Field(ge=2)


class Drop(StrictModel):
    """Remove the residual branch that holds a layer."""

    op: Literal["drop"] = "drop"
    layer: str


class Invert(StrictModel):
    """Factorize a convolution into an expansion, a depthwise convolution and a projection."""

    op: Literal["invert"] = "invert"
    layer: str
    expansion: float = Field(3, gt=0, le=9, description="Times the layer's input channels")
    channels: int | None = Field(None, ge=1, le=2**14, description="In place of expansion")
    linear: bool = Field(False, description="Leave out the block's BatchNorm and ReLU6")
    depthwise: bool = Field(True, description="If not, the first layer keeps the kernel")


class Resize(StrictModel):
    """Resize the image to this size inside the network."""

    op: Literal["resize"] = "resize"
    size: int = Field(ge=8, le=1024)


class Quantize(StrictModel):
    """Quantize the parent's ONNX file to int8. It is a plan's only edit, and nothing is trained."""

    op: Literal["quantize"] = "quantize"


class Volterra(StrictModel):
    """Give a convolution a quadratic term."""

    op: Literal["volterra"] = "volterra"
    layer: str


Edit = Annotated[
    Stretch | Narrow | Split | Drop | Invert | Volterra | Resize | Quantize,
    Field(discriminator="op"),
]


class Recipe(StrictModel):
    """One training run. Unset fields are tuned or follow the time budget, and are recorded."""

    epochs: float | None = Field(
        None, ge=0, le=10_000, description="The time budget does not limit them"
    )
    stages: tuple[Annotated[int, Field(ge=0, le=10**8)], ...] | None = Field(
        None,
        max_length=100,
        description="Optimizer steps in each equal part of the schedule; used in place of epochs",
    )
    learning_rate: float | None = Field(None, gt=0, le=1000)
    batch_size: int | None = Field(None, ge=2, le=4096)
    precision: Literal["float32", "bfloat16"] | None = None
    optimiser: Literal["muon", "adamw", "sgd"] | None = None
    schedule: Literal["linear", "cosine", "step", "constant"] = "linear"
    freeze_norms: bool | None = Field(
        None, description="Keep BatchNorm's statistics, and dropout off"
    )
    frozen_share: float | None = Field(
        None, ge=0, lt=1, description="Of the multiply-adds: the first layers stay fixed"
    )
    weight_decay: float | None = Field(None, ge=0, le=10)
    disturb_label: float = Field(0.0, ge=0, lt=1)
    from_scratch: bool = Field(False, description="From random weights, and with no teacher")
    refit: bool = Field(True, description="Solve the edited layers to match the parent first")
    distil: bool = Field(True, description="Distill the baseline's outputs, besides the labels")
    views: int | None = Field(
        None, ge=1, le=10**7, description="How many cached teacher views to use; by default, all"
    )
    seed: int | None = Field(None, ge=0, lt=2**32, description="By default, the job's")
    sample_images: SampleImages | None = Field(
        None, description="The sample size for channel importance, the refit and calibration"
    )

    @property
    def has_fixed_length(self) -> bool:
        """Whether the run's length is independent of the clock."""
        return self.epochs is not None or self.stages is not None

    @property
    def uses_distillation(self) -> bool:
        """Whether the run distills from the teacher."""
        return self.distil and not self.from_scratch


class Plan(StrictModel):
    """Edits to a trained model, and the training that follows them."""

    name: PlanName
    parent: str = "baseline"
    stock: HubName | None = Field(None, description="A pretrained model, in place of the parent")
    replica_of: PlanName | None = Field(None, description="The plan that this runs on another seed")
    edits: tuple[Edit, ...] = ()
    recipe: Recipe = Recipe()
    reason: str = Field("", max_length=500, description="Why the planner chose it")

    @property
    def quantizes(self) -> bool:
        """Whether the plan quantizes its parent to int8."""
        return Quantize() in self.edits
