"""The preprocessing that converts an image to a model's input."""

from collections.abc import Callable
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal

from PIL import Image
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from netlathe.errors import InputError
from netlathe.spec import PreprocessingChanges

if TYPE_CHECKING:
    from torch import Tensor

MAX_ASPECT_RATIO = 200
MAX_NORMALIZATION_VALUE = 2  # a larger mean or std is for pixel values of 0 to 255


def _check_increasing(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError(f"intensity_range={list(bounds)} must be [low, high] with low < high")
    return bounds


IntensityRange = Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_check_increasing)]


class Preprocessing(BaseModel):
    """Arguments of `timm.data.create_transform`, and the intensity range that precedes it.

    The defaults resize the whole image, with no crop.
    """

    model_config = ConfigDict(frozen=True)

    input_size: tuple[int, int, int] = (3, 224, 224)  # channels, height, width
    interpolation: Literal["bicubic", "bilinear", "nearest", "lanczos"] = "bicubic"
    mean: tuple[float, ...] = Field((0.485, 0.456, 0.406), validate_default=True)
    std: tuple[float, ...] = Field((0.229, 0.224, 0.225), validate_default=True)
    crop_pct: float = 1.0
    crop_mode: Literal["squash", "center", "border"] = "squash"
    # The values that become 0 and 255 in images of over 8 bits per sample.
    intensity_range: IntensityRange | None = None

    @model_serializer(mode="wrap")
    def _omit_unset_range(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value is not None}

    @field_validator("input_size")
    @classmethod
    def _check_channel_count(cls, size: tuple[int, int, int]) -> tuple[int, int, int]:
        if size[0] not in (1, 3):
            raise ValueError(f"input_size must have 1 or 3 channels, not {size[0]}")
        return size

    @field_validator("mean", "std")
    @classmethod
    def _broadcast_to_channels(
        cls, values: tuple[float, ...], info: ValidationInfo
    ) -> tuple[float, ...]:
        if len(values) not in (1, 3):
            raise ValueError(f"{info.field_name} must have 1 or 3 values, not {len(values)}")
        channels = info.data.get("input_size", (3,))[0]
        return values if len(values) == channels else (round(fmean(values), 8),) * channels

    @property
    def channels(self) -> int:
        """The number of input channels: 1 or 3."""
        return self.input_size[0]

    @property
    def image_size(self) -> int | tuple[int, int]:
        """The size in a job's format: one number for a square, else height and width."""
        _, height, width = self.input_size
        return height if height == width else (height, width)

    def get_transform_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `timm.data.create_transform`."""
        return self.model_dump(exclude={"intensity_range"})

    def _replace_fields(self, **changes: object) -> "Preprocessing":
        return self.model_validate(self.model_dump() | changes)

    def replace_image_size(self, size: int | tuple[int, int]) -> "Preprocessing":
        """Return a copy with this height and width."""
        spatial_shape = (size, size) if isinstance(size, int) else size
        return self._replace_fields(input_size=(self.channels, *spatial_shape))

    def convert_to_grayscale(self) -> "Preprocessing":
        """Return a copy with one input channel."""
        return self._replace_fields(input_size=(1, *self.input_size[1:]))

    def disable_crop(self) -> "Preprocessing":
        """Return a copy that resizes the whole image."""
        return self._replace_fields(crop_pct=1.0, crop_mode="squash")

    def apply_overrides(self, changes: PreprocessingChanges) -> "Preprocessing":
        """Return a copy with the job's `preprocessing` fields, after validating them."""
        overrides = changes.model_dump(exclude_none=True)
        for name in ("mean", "std"):
            values = overrides.get(name, ())
            if len(values) == 2 or len(set(values)) > self.channels:
                expected = "one, for a grayscale model" if self.channels == 1 else "one or three"
                raise InputError(f"preprocessing.{name} has {len(values)} values: give {expected}")
            if any(not abs(value) <= MAX_NORMALIZATION_VALUE for value in values):
                raise InputError(
                    f"preprocessing.{name} is {list(values)}, and pixel values are 0 to 1: "
                    "divide it by 255"
                )
        return self._replace_fields(**overrides)

    def build_transform(self, normalize: bool = True) -> Callable[[Image.Image], "Tensor"]:
        """Return the function from a PIL image to a (channels, height, width) tensor."""
        from timm.data import create_transform

        transform = create_transform(**self.get_transform_arguments(), normalize=normalize)

        def preprocess_image(image: Image.Image) -> "Tensor":
            # The crop follows a resize of the shorter edge, which could exhaust the memory.
            if self.crop_mode == "center" and max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(f"its aspect ratio exceeds {MAX_ASPECT_RATIO}")
            return transform(image.convert("L" if self.channels == 1 else "RGB"))

        return preprocess_image
