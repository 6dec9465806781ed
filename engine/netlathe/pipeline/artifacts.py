"""A step's files: the outputs of the steps that it declares, and its own output directory."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from netlathe.export.bundle import read_bundle
from netlathe.graph.network import Network

# Artifact names. A model's directory has the model's name, which contains no dot or underscore.
DATASET = "_dataset"
BASELINE_PREDICTIONS = "baseline.predictions.npy"  # on the validation split
TEACHER_OUTPUTS = "teacher_outputs.safetensors"
REFITTED_BUNDLE, TRAINED_BUNDLE = "{}.refitted", "{}.trained"


@dataclass(frozen=True)
class ArtifactStore:
    """Looks artifacts up by name, which is unique in a job."""

    input_directories: Mapping[str, Path]  # by step name
    output_directory: Path

    def find_path(self, name: str) -> Path | None:
        """Return an artifact's path, or None if neither this step nor an input has written it."""
        directories = self.output_directory, *self.input_directories.values()
        return next((path for d in directories if (path := d / name).exists()), None)

    def get_path(self, name: str) -> Path:
        """Return the path of an artifact that must exist."""
        if path := self.find_path(name):
            return path
        raise FileNotFoundError(f"no input of {list(self.input_directories)} contains {name}")

    def load_network(self, name: str, device: torch.device) -> Network:
        """Return the network of the bundle with this name."""
        network = read_bundle(self.get_path(name)).network
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def save_tensors(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Write a safetensors file."""
        content = save({key: value.cpu().contiguous() for key, value in tensors.items()})
        (self.output_directory / name).write_bytes(content)
