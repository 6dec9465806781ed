"""Find the preprocessing of a source model that does not state it.

The search changes one setting at a time. A few images rank the variants, and the best replaces the
current one only if it is significantly better on other images.
"""

from collections.abc import Collection, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from netlathe.cache import compute_cache_key
from netlathe.data.preprocessing import Preprocessing
from netlathe.graph.layers import BatchNorm
from netlathe.graph.network import Network
from netlathe.importers.sources import compute_network_digest
from netlathe.pipeline.inputs.dataset_loading import DatasetLoader
from netlathe.pipeline.inputs.preprocessing_variants import IMAGE_SIZES, MAX_SIZE_FACTOR, Variant
from netlathe.pipeline.inputs.variant_scoring import VariantScorer
from netlathe.pipeline.runtime import StepRuntime
from netlathe.spec import JobSpec
from netlathe.training.chance import compare_with_chance
from netlathe.training.class_order import HeadMatch

RESULT_FILENAME = "preprocessing.json"
FINALIST_COUNT = 2
MIN_GAIN = 0.02  # in score, on the screening and on the confirmation images


class SearchResult(BaseModel):
    """The selected variant, and a note for the report if it is not the assumed one."""

    variant: Variant
    note: str | None = None


def search_preprocessing(
    spec: JobSpec,
    runtime: StepRuntime,
    dataset: DatasetLoader,
    network: Network,
    match: HeadMatch | None,
    preprocessing: Preprocessing,
    assumed: Collection[str],
) -> SearchResult:
    """Return the best variant of `preprocessing`, in which only the `assumed` settings vary.

    `dataset` must already be decoded.
    """
    if match is None:
        # A new head is trained at any size, and BatchNorm's new statistics absorb any scale.
        has_norms = any(isinstance(layer, BatchNorm) for layer in network.layers_by_name.values())
        can_probe = dataset.data.task.supports_linear_probe and not has_norms
        assumed = {"mean", "std", "channel_order"}.intersection(assumed if can_probe else ())
    initial = Variant(preprocessing=preprocessing)
    if set(assumed) <= {"interpolation"}:
        return SearchResult(variant=initial)
    settings = repr((preprocessing, sorted(assumed), match)), spec.seed
    key = compute_cache_key(
        "preprocessing", dataset.digest, compute_network_digest(network), settings
    )
    with TemporaryDirectory(dir=runtime.artifacts.output_directory) as scratch_directory:
        path = Path(scratch_directory, RESULT_FILENAME)
        if not runtime.cache.fetch_entry(key, path.parent):
            scorer = VariantScorer(runtime, dataset, network, match, preprocessing)
            selected = _select_variant(scorer, initial, assumed, dataset.info.typical_size)
            result = _accept_variant(scorer, initial, selected, match)
            path.write_text(result.model_dump_json(), encoding="utf-8")
            runtime.cache.store_entry(key, path.parent)
        return SearchResult.model_validate_json(path.read_bytes())


def _select_variant(
    scorer: VariantScorer, initial: Variant, assumed: Collection[str], image_size: tuple[int, int]
) -> Variant:
    normalization = scorer.compute_dataset_normalization()
    best = _improve_variant(scorer, initial, initial.list_normalizations(assumed, normalization))
    normalized = best
    if "input_size" in assumed:
        max_size = MAX_SIZE_FACTOR * max(initial.preprocessing.input_size[1:])
        native_size = [image_size] if max(image_size) <= max_size else []
        sizes = [size for size in IMAGE_SIZES if size <= max_size]
        if scorer.screen_variant(best)[0] < 1 - MIN_GAIN and not _is_trained(scorer, best):
            # At a size far from the right one, all normalizations score alike.
            for resized in best.list_sizes(native_size):
                best = _improve_variant(
                    scorer, best, resized.list_normalizations(assumed, normalization)
                )
        best = _improve_variant(scorer, best, best.list_sizes([*native_size, *sizes]))
    if "crop_pct" in assumed and "crop_mode" in assumed:
        best = _improve_variant(scorer, best, best.list_crops())
    if best != normalized:
        best = _improve_variant(scorer, best, best.list_normalizations(assumed, normalization))
    return best


def _improve_variant(
    scorer: VariantScorer, current: Variant, variants: Iterable[Variant]
) -> Variant:
    """Return the best of `variants` if it is clearly better than `current`, or else `current`."""
    required_score = scorer.screen_variant(current)[0] + MIN_GAIN
    if required_score > 1:
        return current
    scores = {
        variant: scorer.screen_variant(variant)[0]
        for variant in filter(scorer.is_runnable, variants)
    }
    improvements = [variant for variant, score in scores.items() if score >= required_score]
    finalists = sorted(improvements, key=scores.__getitem__, reverse=True)[:FINALIST_COUNT]
    if not finalists:
        return current
    best = max(
        finalists,
        key=lambda variant: scorer.evaluator.compute_score(scorer.predict_confirmation(variant)),
    )
    low, high = scorer.evaluator.compute_interval(
        scorer.predict_confirmation(best), scorer.predict_confirmation(current)
    )
    return best if low > 0 and (low + high) / 2 >= MIN_GAIN else current


def _is_trained(scorer: VariantScorer, variant: Variant, known_fraction: float = 1.0) -> bool:
    result = compare_with_chance(scorer.predict_confirmation(variant), scorer.split)
    return result.is_evidence_of_training(known_fraction)


def _accept_variant(
    scorer: VariantScorer, initial: Variant, selected: Variant, match: HeadMatch | None
) -> SearchResult:
    """Return `selected`, unless its score is too low to be evidence about the preprocessing."""
    known_fraction = match.known_fraction if match else 1.0
    if selected == initial or not _is_trained(scorer, selected, known_fraction):
        return SearchResult(variant=initial)
    predictions = scorer.predict_confirmation(selected)
    initial_predictions = scorer.predict_confirmation(initial)
    score = scorer.evaluator.compute_score(predictions)
    initial_score = scorer.evaluator.compute_score(initial_predictions)
    note = (
        f"The source does not state its preprocessing. On {len(predictions)} images, "
        f"{'it' if match else 'a linear probe'} scores {score:.1%} with "
        f"{selected.format_settings()}, which is used, and {initial_score:.1%} with the assumed "
        f"{initial.format_settings()}."
    )
    if selected.is_bgr:
        note += " The exported models take RGB images, and reverse the channels themselves."
    return SearchResult(variant=selected, note=note)
