"""The training loss: the task's loss, plus logit and feature distillation if there is a teacher."""

import math
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.graph.network import Network
from netlathe.training.batches import TrainingBatches, Views
from netlathe.training.forward_pass import run_forward, run_inference

# Relative to the logit distillation loss, whose weight is 1.
LABEL_WEIGHT = 0.5
FEATURE_WEIGHT = 4.0
PROJECTOR_RIDGE = 0.05  # relative to the mean diagonal of the Gram matrix


class Objective(nn.Module):
    """Computes the loss of a batch, and holds every trained parameter.

    With a teacher, `projector` maps the student's features to the teacher's, and `feature_error`
    is the fraction of the teacher's feature variance that it initially leaves unexplained.
    """

    def __init__(self, network: Network, batches: TrainingBatches) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.batches = batches
        self.projector: nn.Linear | None = None
        self.feature_error: float | None = None
        if batches.distillation_targets:
            self.projector, self.feature_error = self._fit_projector()

    def forward(self, batch: Views, bfloat16: bool) -> Tensor:
        outputs, features = run_forward(self.network, self.batches.prepare_inputs(batch), bfloat16)
        task = self.batches.task
        loss, *mixup_losses = (
            task.compute_loss(outputs, labels) for labels in batch["labels"].unbind(1)
        )
        if mixup_losses:
            loss = loss.lerp(mixup_losses[0], batch["share"])
        loss = loss.mean()
        if self.projector is None:
            return loss
        return (
            LABEL_WEIGHT * loss
            + task.compute_distillation_loss(outputs, batch["logits"])
            + FEATURE_WEIGHT * F.mse_loss(self.projector(features), batch["features"])
        )

    @torch.no_grad()
    def _fit_projector(self) -> tuple[nn.Linear, float]:
        """Fit the projector by ridge regression, so that the feature loss starts small."""
        batch_size = min(self.batches.split.inference_batch_size, self.batches.view_count)
        batch_count = math.ceil(self.batches.task.projector_view_count / batch_size)
        sample = list(islice(self.batches.iterate_batches(batch_size, seed=0), batch_count))
        student = self.network.eval()
        x = torch.cat(
            [run_inference(student, self.batches.prepare_inputs(batch))[1] for batch in sample]
        )
        y = torch.cat([batch["features"] for batch in sample])
        x, y = x.flatten(0, -2), y.flatten(0, -2)
        centered = x - x.mean(0)
        gram = centered.T @ centered
        gram.diagonal().add_(PROJECTOR_RIDGE * gram.diagonal().mean() + 1e-8)
        pseudoinverse = torch.linalg.solve(gram, centered.T)
        weight = (pseudoinverse @ y).T
        projector = nn.Linear(x.shape[1], y.shape[1], device=x.device)
        projector.load_state_dict({"weight": weight, "bias": y.mean(0) - weight @ x.mean(0)})
        # A wide student overfits so few views; correct for the fit's degrees of freedom.
        mean_leverage = (pseudoinverse * centered.T).sum() / len(x)
        return projector, float(F.mse_loss(projector(x), y) / (1 - mean_leverage))
