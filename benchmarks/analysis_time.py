"""The time to analyze a network, against one standard training pass over the same images.

    python -m benchmarks.analysis_time DATASET [--model NAME] [--image-size 224] [--images 88 256]

The analysis computes channel importance and class separation. A default job of ten minutes reads
88 images for ResNet-50 at 224 px. The training pass has its images in memory, and has warmed up.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
import torch.nn.functional as F

from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.data.decoding import decode_dataset
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.graph.capture import capture_network
from netlathe.pipeline.runner import warm_up
from netlathe.search.separation import measure_separation
from netlathe.spec import Limits
from netlathe.surgery.batch_norm import fold_norms
from netlathe.surgery.channel_importance import order_channels

BATCH_SIZE = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("--model", default="resnet50.a1_in1k")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--images", type=int, nargs="+", default=[88, 256])
    args = parser.parse_args()
    warm_up()
    with TemporaryDirectory() as scratch_directory:
        sample_list = find_dataset(args.dataset, Limits()).read(Path(scratch_directory))
        decoded_directory = Path(scratch_directory, "data")
        preprocessing = Preprocessing().replace_image_size(args.image_size)
        decode_dataset(sample_list, preprocessing, 0, Limits(), decoded_directory, lambda _: None)
        split = DecodedDataset(decoded_directory, torch.device("cpu")).get_split("train")
        model = timm.create_model(args.model, pretrained=True, num_classes=split.class_count)
        folded_network, _ = fold_norms(capture_network(model, split.input_shape))
        folded_network.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters())

        def run_training_pass(indices):
            for batch_indices in indices.split(BATCH_SIZE):
                optimizer.zero_grad()
                logits = model(split.get_images(batch_indices).contiguous())
                F.cross_entropy(logits, split.labels[batch_indices]).backward()
                optimizer.step()

        def run_analysis(indices):
            order_channels(folded_network, split.iterate_batches(indices), image_count=len(indices))
            measure_separation(folded_network, split, indices)

        def measure_seconds(function, image_count):
            start_time = time.monotonic()
            function(split.sample_balanced_indices(image_count, 0))
            return time.monotonic() - start_time

        run_training_pass(split.sample_balanced_indices(BATCH_SIZE, 0))
        for image_count in args.images:
            training_seconds = measure_seconds(run_training_pass, image_count)
            analysis_seconds = measure_seconds(run_analysis, image_count)
            ratio = analysis_seconds / training_seconds
            print(f"{image_count}: {training_seconds:.1f} s, {analysis_seconds:.1f} s, {ratio:.2f}")


if __name__ == "__main__":
    main()
