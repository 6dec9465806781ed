"""The stretch-and-split paper's planner on the paper's two networks, all trained from scratch.

    python benchmarks/paper_planner.py DATASET [--image-size 32] [--epochs 2] [--seeds 1]

VGG-11 has BatchNorm here, and one linear layer instead of three.
"""

import argparse
from tempfile import TemporaryDirectory

from torchvision import models

import netlathe

NETWORK_BUILDERS = {
    "VGG-11": lambda: models.vgg11_bn().features,
    "GoogLeNet": lambda: models.googlenet(aux_logits=False, init_weights=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    recipe = {"epochs": args.epochs, "from_scratch": True, "learning_rate": 2e-3, "batch_size": 32}
    print("| Network | Model | Test | Latency, ms | Parameters |")
    for name, build_network in NETWORK_BUILDERS.items():
        with TemporaryDirectory() as output_directory:
            report = netlathe.refine(
                build_network(),
                args.dataset,
                out=output_directory,
                image_size=args.image_size,
                strategy="separation",
                operations=["stretch", "split"],
                budget={"candidates": 2},
                training={"baseline": recipe},
                recipe=recipe,
                seeds=args.seeds,
            )
        for model in report.candidates:
            cells = f"{model.test_score:.1%} | {model.latency_ms:.2f} | {model.params:,}"
            print(f"| {name} | {model.plan.reason} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
