"""Score a source model's own head on a dataset, and detect whether it was trained on it."""

from dataclasses import dataclass

from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.graph.network import Network
from netlathe.progress import ProgressReporter
from netlathe.tasks.task import OutputIndices
from netlathe.training.chance import ScoreAgainstChance, compare_with_chance
from netlathe.training.class_order import HeadMatch, apply_class_order, find_class_order, match_head
from netlathe.training.forward_pass import predict_split


@dataclass(frozen=True)
class SourceEvaluation:
    """A source with its outputs in the dataset's class order, and its score on validation."""

    network: Network
    match: HeadMatch
    order: OutputIndices
    result: ScoreAgainstChance

    @property
    def has_all_classes(self) -> bool:
        """True if the source has an output for each of the dataset's classes."""
        return self.match.is_permutation or not self.match.unnamed_classes

    @property
    def was_trained_on_dataset(self) -> bool:
        """True if it scores far above chance on the classes that it has."""
        return self.result.is_evidence_of_training(self.match.known_fraction)


def evaluate_source(
    source: Network,
    source_labels: list[str] | None,
    data: DecodedDataset,
    image_count: int,
    reporter: ProgressReporter,
) -> SourceEvaluation | None:
    """Return the source's score, or None if it has no head for the dataset's classes."""
    train, val = data.get_split("train"), data.get_split("val")
    match = match_head(source, source_labels, data.report.labels, train.task)
    if match is None:
        return None
    order = find_class_order(source, match, train, val, image_count)
    network = apply_class_order(source, order, train.task)
    predictions = predict_split(network, val, val.sample_balanced_indices(image_count, 0)).numpy()
    evaluation = SourceEvaluation(network, match, order, compare_with_chance(predictions, val))
    if evaluation.was_trained_on_dataset and network is not source:
        reporter.add_note(_describe_order(evaluation, data.report.labels))
    return evaluation


def _describe_order(evaluation: SourceEvaluation, labels: list[str]) -> str:
    order = evaluation.order
    if not evaluation.match.is_permutation:
        kept_count = sum(output is not None for output in order)
        return f"The source has {kept_count} of the {len(labels)} classes, matched by name."
    if None in order:
        return f"The source's single output is the logit of {labels[order.index(0)]!r}."
    return "The source's outputs were in another order than the labels, and now match them."
