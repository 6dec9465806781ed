"""One optimizer step on one batch. On a GPU it is captured and replayed as a CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from netlathe.graph.layers import mixes_channels
from netlathe.plan import Recipe
from netlathe.training.batches import Views
from netlathe.training.muon import Muon
from netlathe.training.objective import Objective

WEIGHT_DECAYS = {"muon": 0.15, "adamw": 0.05, "sgd": 5e-4}
# Orthogonalizing a matrix whose smaller dimension exceeds this costs more time than it saves.
MAX_MUON_WIDTH = 256
MAX_MUON_WIDTH_FROZEN_NORMS = 128
EAGER_STEPS = 2  # before capture: cuDNN selects its algorithms, and the optimizers create state


def _view_as_matrix(tensor: Tensor) -> Tensor:
    """Return a channels-last convolution weight as a matrix, and any other tensor unchanged."""
    return tensor.movedim(1, -1).flatten(1) if tensor.dim() == 4 else tensor


class TrainStep:
    """A callable that runs the forward pass, the backward pass and the optimizers on a batch."""

    def __init__(self, objective: Objective, recipe: Recipe, use_cuda_graph: bool = True) -> None:
        self.objective = objective.train(not recipe.freeze_norms)
        self.bfloat16 = recipe.precision == "bfloat16"
        self._learning_rate = torch.zeros((), device=objective.network.device)
        self._use_cuda_graph = (
            use_cuda_graph
            and self._learning_rate.is_cuda
            and objective.batches.task.supports_cuda_graph
        )
        self._graph: torch.cuda.CUDAGraph | None = None
        self._step_count = 0
        # The optimizers update contiguous views, because fused AdamW copies channels-last weights.
        self._parameter_views = {
            p: _view_as_matrix(p.detach()) for p in objective.parameters() if p.requires_grad
        }
        self._optimizers = self._create_optimizers(recipe)

    def _create_optimizers(self, recipe: Recipe) -> list[torch.optim.Optimizer]:
        network = self.objective.network
        optimizer_name = recipe.optimiser or "muon"
        hidden_weights = {
            layer.weight
            for name, layer in network.weighted_layers.items()
            if name not in network.heads and mixes_channels(layer)
        }
        max_width = MAX_MUON_WIDTH_FROZEN_NORMS if recipe.freeze_norms else MAX_MUON_WIDTH
        muon_params, decay_params, no_decay_params = [], [], []
        for parameter, view in self._parameter_views.items():
            suits_muon = parameter in hidden_weights and min(view.shape) <= max_width
            if suits_muon and optimizer_name == "muon":
                muon_params.append(view)
            elif view.dim() > 1:
                decay_params.append(view)
            else:
                no_decay_params.append(view)

        weight_decay = recipe.weight_decay
        if weight_decay is None:
            weight_decay = WEIGHT_DECAYS[optimizer_name]
        groups: list[dict[str, Any]] = [
            {"params": decay_params, "weight_decay": weight_decay},
            {"params": no_decay_params, "weight_decay": 0},
        ]
        if optimizer_name == "sgd":
            return [torch.optim.SGD(groups, self._learning_rate, 0.9, nesterov=True, fused=True)]
        adamw = torch.optim.AdamW(
            groups, self._learning_rate, (0.9, 0.99), fused=True, capturable=self._use_cuda_graph
        )
        if not muon_params:
            return [adamw]
        dtype = torch.bfloat16 if self.bfloat16 else torch.float32
        return [adamw, Muon(muon_params, self._learning_rate, weight_decay, dtype)]

    def __call__(self, batch: Views, learning_rate: float) -> Tensor:
        """Run one step and return its loss, without synchronizing with the device."""
        self._learning_rate.fill_(learning_rate)
        self._step_count += 1
        if not self._use_cuda_graph or self._step_count <= EAGER_STEPS:
            return self._run_step(batch)
        if self._graph is None:
            self._static_batch = {key: value.clone() for key, value in batch.items()}
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._static_loss = self._run_step(self._static_batch)
        for key, value in batch.items():
            self._static_batch[key].copy_(value)
        self._graph.replay()
        return self._static_loss

    def _run_step(self, batch: Views) -> Tensor:
        loss = self.objective(batch, self.bfloat16)
        gradients = torch.autograd.grad(loss, list(self._parameter_views), materialize_grads=True)
        for view, gradient in zip(self._parameter_views.values(), gradients, strict=True):
            view.grad = _view_as_matrix(gradient).contiguous()
        for optimizer in self._optimizers:
            optimizer.step()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        """Return the weights, the optimizers' states and the RNG state, for a checkpoint."""
        return {
            "weights": self.objective.state_dict(),
            "optimisers": [optimizer.state_dict()["state"] for optimizer in self._optimizers],
            "random": torch.get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.objective.load_state_dict(state["weights"])
        for optimizer, optimizer_state in zip(self._optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
            for group in optimizer.param_groups:
                group["lr"] = self._learning_rate  # loading replaced it with a copy
        torch.set_rng_state(state["random"])
