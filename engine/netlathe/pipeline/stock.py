"""The pretrained models of `compare_with`, adapted to take the job's inputs."""

import torch
from torch import Tensor, nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.graph.network import Network
from netlathe.importers.sources import load_source
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.tasks.head import detect_dense_prediction_task, extract_logits_network


class Renormalize(nn.Module):
    """Convert the job's normalization, perhaps of grayscale, to the one that a model expects."""

    scale: Tensor
    shift: Tensor

    def __init__(self, actual: Preprocessing, expected: Preprocessing) -> None:
        super().__init__()
        mean, std, expected_mean, expected_std = (
            torch.tensor(values)[:, None, None]
            for values in (actual.mean, actual.std, expected.mean, expected.std)
        )
        self.register_buffer("scale", std / expected_std)
        self.register_buffer("shift", (mean - expected_mean) / expected_std)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift


def load_stock_network(reference: str, runtime: StepRuntime, data: JobData) -> Network:
    """Return a pretrained classifier that takes the job's inputs."""
    runtime.reporter.report_progress(f"loading {reference}")
    actual = data.dataset.preprocessing
    try:
        source = load_source(reference, None, runtime.reporter.context.limits)
        module, expected = source.module, source.preprocessing
        if (actual.mean, actual.std) != (expected.mean, expected.std):
            module = nn.Sequential(Renormalize(actual, expected), module)
        network = extract_logits_network(capture_network(module, actual.input_size))
        if task := detect_dense_prediction_task(network):
            raise InputError(f"it is for {task}: name a classifier, which gets the task's head")
    except InputError as error:
        raise InputError(f"compare_with {reference}: {error}") from error
    return network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
