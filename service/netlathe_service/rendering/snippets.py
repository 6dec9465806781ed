"""Python code that a model's page offers to copy."""

from collections.abc import Mapping, Sequence


def build_threshold_snippet(
    class_thresholds: Mapping[str, float], labels: Sequence[str], task: str
) -> str:
    """Return code that runs model.pt2 on the batch `images` and applies `class_thresholds`.

    `task` is any but detection. Classes appear by index, so the code has no user's text.
    """
    thresholds = {labels.index(label): value for label, value in class_thresholds.items()}
    # A segmenter's (N, classes, H, W) logits need the class axis last.
    transpose = ".permute(0, 2, 3, 1)" if task == "segmentation" else ""
    if task == "multilabel":
        imports = "compute_probabilities"
        decision = f"probabilities >= [thresholds.get(i, 0.5) for i in range({len(labels)})]"
    else:
        imports = "compute_probabilities, select_classes"
        decision = "select_classes(probabilities, thresholds)"
    return (
        "import torch\n"
        f"from predict import {imports}\n\n"
        f"thresholds = {thresholds}  # by class index\n"
        f'logits = torch.export.load("model.pt2").module()(images){transpose}\n'
        f'probabilities = compute_probabilities(logits.detach().numpy(), "{task}")\n'
        f"predicted = {decision}"
    )
