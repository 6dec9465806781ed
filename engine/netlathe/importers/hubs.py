"""Resolve a `timm:`, `torchvision:` or `hf:` model reference to an architecture."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.graph.capture import summarize_error
from netlathe.importers import torchvision_ssd
from netlathe.importers.architecture import Architecture, parse_preprocessing
from netlathe.importers.repositories import resolve_repository_model
from netlathe.references import Reference, Scheme, parse_model_reference

# torchvision's options for their pretrained weights, without the training-only auxiliary heads.
_INCEPTION_OPTIONS = {"aux_logits": False, "transform_input": True, "init_weights": False}
_TORCHVISION_OPTIONS = {"googlenet": _INCEPTION_OPTIONS, "inception_v3": _INCEPTION_OPTIONS}


def find_architecture(reference: str) -> Architecture | None:
    """Return the architecture that `reference` names, or None if it refers to files."""
    parsed = parse_model_reference(reference)
    resolve_model = _RESOLVERS.get(parsed.scheme)
    return resolve_model(parsed) if resolve_model else None


def _resolve_timm_model(reference: Reference) -> Architecture:
    import timm

    name = reference.name
    pretrained_names = timm.list_pretrained()
    is_untagged_model = "." not in name and timm.is_model(name)
    if name not in pretrained_names and not is_untagged_model:
        raise _make_unknown_model_error("timm", name, pretrained_names)
    config = timm.get_pretrained_cfg(name)
    return Architecture(
        lambda: timm.create_model(name, pretrained=True),
        lambda class_count: timm.create_model(name, num_classes=class_count),
        parse_preprocessing(config.to_dict() if config else {}),
    )


def _resolve_torchvision_model(reference: Reference) -> Architecture:
    from torchvision import models

    name, _, weights_tag = reference.name.partition(".")
    segmenter_names = models.list_models(models.segmentation)
    names_with_backbone = [*segmenter_names, *torchvision_ssd.MODEL_NAMES]
    model_names = [*models.list_models(models), *names_with_backbone]
    if name not in model_names:
        raise _make_unknown_model_error("torchvision", reference.name, model_names)
    weights_by_tag = models.get_model_weights(name).__members__
    weights = weights_by_tag.get(weights_tag or "DEFAULT")
    if weights is None:
        tagged_names = [f"{name}.{tag}" for tag in weights_by_tag]
        raise _make_unknown_model_error("torchvision", reference.name, tagged_names)

    def load_pretrained() -> nn.Module:
        return models.get_model(name, weights=weights, progress=False)

    def build_untrained(class_count: int) -> nn.Module:
        options: dict[str, Any] = _TORCHVISION_OPTIONS.get(name, {})
        if name in names_with_backbone:
            options = {"weights_backbone": None}
        return models.get_model(name, num_classes=class_count, **options)

    labels = weights.meta["categories"]
    if name in torchvision_ssd.MODEL_NAMES:  # its preprocessing is read from the module
        variants = (torchvision_ssd.build_wide_ssdlite,) if name == torchvision_ssd.SSDLITE else ()
        return Architecture(
            load_pretrained, build_untrained, Preprocessing(), labels[1:], "detection", variants
        )
    preset = weights.transforms()
    settings = {"interpolation": preset.interpolation.value, "mean": preset.mean, "std": preset.std}
    if name in segmenter_names:
        preprocessing = Preprocessing(**settings).replace_image_size(preset.resize_size[0])
        return Architecture(load_pretrained, build_untrained, preprocessing, labels, "segmentation")
    settings |= {"crop_pct": preset.crop_size[0] / preset.resize_size[0], "crop_mode": "center"}
    preprocessing = Preprocessing(**settings).replace_image_size(preset.crop_size[0])
    return Architecture(load_pretrained, build_untrained, preprocessing)


def _resolve_hub_model(reference: Reference) -> Architecture:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def download_file(filename: str) -> Path | None:
        try:
            return Path(hf_hub_download(reference.name, filename, revision=reference.revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # from huggingface_hub, its HTTP client or the operating system
            raise InputError(
                f"cannot download {filename} of {reference} ({summarize_error(error)}): check the "
                "name and the connection, or pass the model as a local directory"
            ) from error

    return resolve_repository_model(str(reference), download_file)


_RESOLVERS = {
    Scheme.TIMM: _resolve_timm_model,
    Scheme.TORCHVISION: _resolve_torchvision_model,
    Scheme.HUGGING_FACE: _resolve_hub_model,
}


def _make_unknown_model_error(library: str, name: str, model_names: Iterable[str]) -> InputError:
    close_matches = get_close_matches(name, model_names, cutoff=0)
    suggestions = ", ".join(f"{library}:{match}" for match in close_matches)
    return InputError(f"{library} has no model {name!r}: the closest matches are {suggestions}")
