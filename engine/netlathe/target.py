"""The deployment target of a job, and the schema of a device's cost table. Imports no torch."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import Field, model_validator

from netlathe.plan import StrictModel

LayerKind = Literal["conv", "depthwise", "linear", "pool", "activation"]
MAX_GRID_COUNT = 2000
MAX_GRID_WIDTHS = 8  # along each axis
_TABLE_HINT = "use the file that `netlathe measure --costs` wrote"

ThreadCount = Annotated[int, Field(ge=1, le=256)]
BatchSize = Annotated[int, Field(ge=1, le=1024)]
SpatialSize = Annotated[int, Field(ge=1, le=10**7)]
Milliseconds = Annotated[float, Field(gt=0, le=1e12)]
GridWidths = Annotated[
    tuple[Annotated[int, Field(ge=0, le=10**7)], ...],
    Field(min_length=1, max_length=MAX_GRID_WIDTHS),
]
GridRow = Annotated[tuple[Milliseconds, ...], Field(max_length=MAX_GRID_WIDTHS)]


class Geometry(NamedTuple):
    """Everything that determines a layer's latency, except its channel counts."""

    kind: LayerKind
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    output: tuple[int, ...]  # height and width
    int8: bool = False

    @property
    def input_size(self) -> tuple[int, ...]:
        """The height and width of the input, assuming "same" padding."""
        return tuple(size * stride for size, stride in zip(self.output, self.stride, strict=True))

    @property
    def has_weights(self) -> bool:
        """Whether the layer is a convolution or a linear layer."""
        return self.kind not in ("pool", "activation")


class Grid(StrictModel):
    """The latency of one layer geometry for one batch, at each input and output width."""

    kind: LayerKind
    kernel: tuple[SpatialSize, SpatialSize]
    stride: tuple[SpatialSize, SpatialSize]
    output: tuple[SpatialSize, SpatialSize]
    int8: bool = False
    inputs: GridWidths = Field(
        description="Input channel counts; only 0 for a depthwise, pooling or activation layer"
    )
    outputs: GridWidths = Field(description="Output channel counts")
    ms: tuple[GridRow, ...] = Field(max_length=MAX_GRID_WIDTHS)

    @classmethod
    def from_latencies(
        cls,
        geometry: Geometry,
        inputs: list[int],
        outputs: list[int],
        latencies_ms: Iterable[Iterable[float]],
    ) -> Self:
        """Return a grid with latencies rounded to 4 digits, since a job's spec embeds its table."""
        rounded_ms = [[float(f"{value:.4g}") for value in row] for row in latencies_ms]
        fields = {"inputs": inputs, "outputs": outputs, "ms": rounded_ms}
        return cls.model_validate(geometry._asdict() | fields)

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        axes = (self.inputs, self.outputs)
        is_increasing = all(lower < upper for axis in axes for lower, upper in pairwise(axis))
        if self.kind in ("conv", "linear"):
            has_valid_inputs = self.inputs[0] > 0
        else:
            has_valid_inputs = self.inputs == (0,)
        if not (is_increasing and has_valid_inputs and self.outputs[0] > 0):
            raise ValueError(
                f"inputs={self.inputs} and outputs={self.outputs} are not the increasing channel "
                f"counts of a {self.kind} layer: {_TABLE_HINT}"
            )
        if [len(row) for row in self.ms] != [len(self.outputs)] * len(self.inputs):
            raise ValueError("ms must have a row for each input and a column for each output")
        return self


class CostTable(StrictModel):
    """The layer latencies that `netlathe measure` recorded on a device, and their calibration."""

    format_version: Literal[1] = 1
    hardware: str = Field(max_length=300, pattern=r"^[^\x00]+$")
    threads: ThreadCount
    batch: BatchSize
    step: int = Field(ge=1, le=64, description="The runtime pads channels to a multiple of it")
    call_ms: Milliseconds = Field(description="The latency of a trivial model")
    # With these two, the estimate for the measured model equals its measured latency.
    scale: float = Field(1, gt=0, le=1, description="The factor on the sum of layer latencies")
    fetch_ms: float = Field(
        0, ge=0, le=1e12, description="The time to fetch weight_bytes of weights from memory"
    )
    weight_bytes: int = Field(ge=1, le=2**40)
    grids: tuple[Grid, ...] = Field(max_length=MAX_GRID_COUNT)

    @model_validator(mode="after")
    def _check_layer_kinds(self) -> Self:
        float_kinds = {grid.kind for grid in self.grids if not grid.int8}
        missing_kinds = set(get_args(LayerKind)) - float_kinds
        if missing_kinds:
            raise ValueError(f"grids has no {min(missing_kinds)} layer: {_TABLE_HINT}")
        return self


class Target(StrictModel):
    """The runtime, thread count and batch size that a job's latencies apply to."""

    runtime: Literal["onnxruntime", "cuda"] = Field(
        "onnxruntime", description="ONNX Runtime on the CPU, or PyTorch on a GPU"
    )
    threads: ThreadCount = 1
    batch: BatchSize = Field(1, description="A latency is that of the whole batch")
    costs: CostTable | None = Field(
        None,
        description="Another device's cost table, from `netlathe measure`: latencies are estimated",
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_table_defaults(cls, fields: Any) -> Any:
        table = fields.get("costs") if isinstance(fields, dict) else None
        if not isinstance(table, dict | CostTable):
            return fields
        defaults = {key: value for key, value in dict(table).items() if key in ("threads", "batch")}
        return defaults | fields

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.runtime == "cuda" and (self.costs or self.threads > 1):
            raise ValueError(
                "threads and costs apply only to ONNX Runtime: leave them out for cuda"
            )
        if self.costs and (self.threads, self.batch) != (self.costs.threads, self.costs.batch):
            raise ValueError(
                f"the cost table is for threads {self.costs.threads} and batch {self.costs.batch}, "
                f"not {self.threads} and {self.batch}: omit both, or measure the device again"
            )
        return self

    @property
    def supports_int8(self) -> bool:
        """Whether the runtime can execute quantized int8 models."""
        return self.runtime == "onnxruntime"


DEFAULT_TARGET = Target()
