"""Test capture, every operation, training, reload and export on real architectures.

    python benchmarks/zoo.py [--results FILE] [--macs-only] [timm:NAME | torchvision:NAME ...]

Weights are random, with BatchNorm calibrated so that outputs depend on the input. With a results
file, a model that has a line there is not run again, unless it failed or is named.
"""

import argparse
import json
import os
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from zoo_torch_pruning import is_halved, run_torch_pruning

import netlathe
from netlathe.cache import Cache
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.export.onnx_export import export_onnx
from netlathe.export.quantization import quantize_onnx
from netlathe.export.runtime import open_session, run_session
from netlathe.graph.blocks import find_residual_branches
from netlathe.graph.capture import capture_network, summarize_error
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.network import Network
from netlathe.graph.summary import count_layer_macs, count_macs
from netlathe.importers.hubs import find_architecture
from netlathe.latency.cost_model import CostModel
from netlathe.pipeline.runner import warm_up
from netlathe.plan import Drop, Invert, Resize, Split, Stretch, Volterra
from netlathe.search.allocation import Allocator
from netlathe.search.rewrites import predict_rank_losses
from netlathe.surgery.apply import apply_edits, edit_structure
from netlathe.surgery.batch_norm import add_missing_norms
from netlathe.surgery.channel_importance import order_channels
from netlathe.surgery.parent import ParentStatistics, is_ungrouped_conv
from netlathe.tasks.head import attach_linear_head, extract_logits_network
from netlathe.training.forward_pass import run_forward

IMAGE_COUNT = 16
CHECK_IMAGE_COUNT = 4
CLASS_COUNT = 7
DEFAULT_IMAGE_SIZE = 64
IMAGE_SIZE_OVERRIDES = {"torchvision:inception_v3": 107}
# Relative to the outputs' variation between images, so that a model that ignores its input fails.
OUTPUT_TOLERANCE = 0.01
MACS_TOLERANCE = 0.001
TORCHVISION_NAMES = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 vgg11 wide_resnet50_2
"""
TIMM_NAMES = """
    convmixer_1024_20_ks9_p14 convnextv2_atto cs3darknet_focus_s cspnext_tiny dla46_c dpn48b
    eca_resnext26ts efficientnet_b0_gn ese_vovnet19b_slim fasternet_t0 fbnetc_100 gcresnext26ts
    gernet_s ghostnet_050 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto lcnet_035
    legacy_seresnet18 legacy_xception mambaout_femto mixnet_s mobilenetv1_100
    mobilenetv4_conv_small_035 mobileone_s1 mobilevit_xxs nf_regnet_b0 poolformer_s12
    repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_48w_2s resnest14d resnetv2_18 rexnet_100
    selecsls42 skresnet18 spnasnet_100 starnet_s050 tf_efficientnet_lite0 tinynet_e
"""
MODELS = [f"torchvision:{name}" for name in TORCHVISION_NAMES.split()]
MODELS += [f"timm:{name}" for name in TIMM_NAMES.split()]


@torch.no_grad()
def build_initialized_model(reference, images):
    """Return a model with random weights, whose outputs depend on the input and on every branch."""
    module = find_architecture(reference).build_untrained(CLASS_COUNT)
    has_norm_layers = any("Norm" in type(layer).__name__ for layer in module.modules())
    for name, parameter in module.named_parameters():
        if parameter.dim() > 1 and not has_norm_layers:
            nn.init.kaiming_uniform_(parameter)
        elif "bias" not in name and parameter.flatten()[:100].abs().max() < 1e-3:
            parameter.uniform_(0.1, 0.3)  # zero-initialized scales would disable whole branches
    torch.optim.swa_utils.update_bn([images], module)
    return module.eval()


def assert_outputs_close(description, actual, expected):
    error = (actual - expected).norm() / (expected - expected.mean(0)).norm()
    assert error < OUTPUT_TOLERANCE, f"{description} has a relative output error of {error:.2g}"


def compute_macs_deviation(module, network: Network):
    """Return the relative difference between `count_macs` and PyTorch's flop counter."""
    # The counter omits fused attention. Gradients are enabled, which keeps modules off that path.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, *network.input_shape))
    return abs(count_macs(network) / (counter.get_total_flops() / 2) - 1)


def check_macs(references):
    """Print each model's deviation from the flop counter, and return the exit status."""
    deviations = []
    for reference in references:
        module = find_architecture(reference).build_untrained(CLASS_COUNT)
        image_size = IMAGE_SIZE_OVERRIDES.get(reference, DEFAULT_IMAGE_SIZE)
        network = capture_network(module.eval(), (3, image_size, image_size))
        deviations.append(compute_macs_deviation(module, network))
        print(f"{reference}: {count_macs(network):,}, deviation {deviations[-1]:.4%}", flush=True)
    print(f"The largest deviation of {len(deviations)} is {max(deviations):.4%}.")
    return int(max(deviations) > MACS_TOLERANCE)


def plan_half_macs(parent: ParentStatistics, cache_directory):
    """Return the planner's first edits that halve the multiply-adds, and the channel orders.

    `invert` is used only if pruning channels and dropping blocks is not enough.
    """
    importance = order_channels(parent.network, [parent.images])
    cost_model = CostModel(parent.network, "macs", Cache(cache_directory, 0))
    for operations in (["narrow", "drop"], ["narrow", "drop", "invert"]):
        rank_losses = predict_rank_losses(parent) if "invert" in operations else {}
        allocator = Allocator(
            parent.network, importance.losses, cost_model, operations, rank_losses=rank_losses
        )
        for allocation in allocator.trace_path():
            if allocation.cost_fraction <= 0.5:
                return allocation.edits, importance.orders
    return allocation.edits, importance.orders


def select_edit_per_operation(network: Network, unpinned_groups):
    """Return the first edit of each operation that is valid for `network`."""
    conv_names = [
        name for name, layer in network.weighted_layers.items() if is_ungrouped_conv(layer)
    ]
    edits_by_operation = (
        [Drop(layer=branch.layers[0]) for branch in find_residual_branches(network)],
        [Stretch(layer=group.name, factor=1.5) for group in unpinned_groups],
        [Split(layer=name, groups=2) for name in conv_names[1:]],
        [Invert(layer=name, expansion=1) for name in conv_names[1:]],
        [Volterra(layer=conv_names[0])],
        [Resize(size=network.input_shape[1] * 3 // 4)],
    )
    selected_edits = []
    for operation_edits in edits_by_operation:
        for edit in operation_edits:
            with suppress(InputError):
                edit_structure(network, [*selected_edits, edit], {})
                selected_edits.append(edit)
                break
    return selected_edits


def check_training_step(network: Network, images):
    """Train for one step, and assert that every weight has a finite gradient."""
    logits, _ = run_forward(network.train(), images.to(memory_format=torch.channels_last))
    F.cross_entropy(logits, torch.arange(len(images)) % CLASS_COUNT).backward()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    assert nn.utils.clip_grad_norm_(parameters, 1).isfinite(), "a gradient is not finite"
    assert all(parameter.grad is not None for parameter in parameters), "a weight has no gradient"
    torch.optim.SGD(parameters, 1e-3).step()


def check_export(network: Network, images, directory):
    """Assert that the bundle and the float ONNX file match `network`, and that int8 is finite."""
    bundle = Bundle(network.eval(), list("abcdefg"), Preprocessing(input_size=images.shape[1:]))
    float_path, int8_path = directory / "model.onnx", directory / "int8.onnx"
    save_bundle(bundle, directory)
    export_onnx(bundle, images, float_path)
    quantize_onnx(float_path, [images.numpy()], int8_path)
    float_logits, int8_logits = (
        torch.from_numpy(run_session(open_session(path), images.numpy())[0])
        for path in (float_path, int8_path)
    )
    with torch.no_grad():
        expected = network(images)
        assert_outputs_close("the bundle", netlathe.load(directory)(images), expected)
    assert_outputs_close("the ONNX file", float_logits, expected)
    assert int8_logits.isfinite().all(), "the int8 model's outputs are not finite"


def run_checks(module, images, directory):
    """Run every check on `module`, and return the fields of its table row."""
    captured = capture_network(module, images.shape[1:])
    deviation = compute_macs_deviation(module, captured)
    assert deviation <= MACS_TOLERANCE, f"multiply-adds deviate by {deviation:.2%}"
    source = extract_logits_network(captured)
    network = attach_linear_head(add_missing_norms(source, images), CLASS_COUNT)
    nn.init.kaiming_uniform_(network.layers_by_name[network.head].weight)
    check_images = images[:CHECK_IMAGE_COUNT]
    with torch.no_grad():
        assert_outputs_close("the captured network", source(check_images), module(check_images))
    coupling = ChannelCoupling(network)
    pinned_names = [name for name in network.weighted_layers if coupling.get_pin_reason(name)]

    parent = ParentStatistics(network, images)
    pruning_edits, channel_orders = plan_half_macs(parent, directory)
    pruned = apply_edits(parent, pruning_edits, channel_orders)

    parent = ParentStatistics(pruned, images)
    groups = ChannelCoupling(parent.network).groups.values()
    unpinned_groups = [group for group in groups if not group.pinned]
    widening_edits = [
        Stretch(layer=group.name, factor=1.25) for group in unpinned_groups if not group.is_pooled
    ]
    stem_edit = Volterra(layer=next(iter(pruned.weighted_layers)))
    widened = apply_edits(parent, [*widening_edits, stem_edit], {})
    with torch.no_grad():
        assert_outputs_close("the widened network", widened(check_images), pruned(check_images))

    edits = select_edit_per_operation(parent.network, unpinned_groups)
    edited = apply_edits(parent, edits, {}).to(memory_format=torch.channels_last)
    check_training_step(edited, images)
    check_export(edited, check_images, directory)

    pinned_macs = sum(count_layer_macs(network, name) for name in pinned_names)
    applied_operations = {edit.op for edit in (*pruning_edits, *edits)}
    return {
        "macs_fraction": count_macs(pruned) / count_macs(network),
        "operations": sorted({edit.op for edit in pruning_edits}),
        "pinned_fraction": pinned_macs / count_macs(network),
        "skipped": sorted({"drop", "split", "invert", "resize"} - applied_operations),
    }


def benchmark_model(reference):
    """Return one line of the results file."""
    torch.manual_seed(0)
    start_time = time.perf_counter()
    image_size = IMAGE_SIZE_OVERRIDES.get(reference, DEFAULT_IMAGE_SIZE)
    images = F.interpolate(torch.randn(IMAGE_COUNT, 3, 8, 8), image_size, mode="bilinear")
    module = build_initialized_model(reference, images)
    result = {"model": reference}
    try:
        with TemporaryDirectory() as directory:
            result |= run_checks(module, images, Path(directory))
    except Exception as error:
        result["failed"] = f"{type(error).__name__}: {summarize_error(error)}"
    result["torch_pruning"] = run_torch_pruning(module, images[:2], CLASS_COUNT)
    return result | {"seconds": round(time.perf_counter() - start_time, 1)}


def format_row(result):
    cells = [f"`{result['model']}`"]
    if "failed" in result:
        cells.append(result["failed"])
    else:
        cells += [f"{result['macs_fraction']:.0%}", ", ".join(result["operations"])]
        cells += [f"{result['pinned_fraction']:.0%}", ", ".join(result["skipped"])]
    outcome = result["torch_pruning"]
    cells.append(outcome if isinstance(outcome, str) else f"{outcome:.0%}")
    return f"| {' | '.join(cells)} |"


def print_results(results):
    print("| Model | Remaining | Operations | Pinned | Not applicable | Torch-Pruning |")
    print("| --- " * 6 + "|")
    for result in results:
        print(format_row(result))
    failed_count = sum("failed" in result for result in results)
    halved_count = sum(result.get("macs_fraction", 1) <= 0.5 for result in results)
    reference_count = sum(is_halved(result["torch_pruning"]) for result in results)
    print(
        f"\nOf {len(results)}, {failed_count} fail and {halved_count} reach half; "
        f"Torch-Pruning halves {reference_count}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(os.devnull))
    parser.add_argument("--macs-only", action="store_true", help="only check multiply-adds")
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    warm_up()
    warnings.simplefilter("ignore")
    if args.macs_only:
        return check_macs(args.models or MODELS)
    with args.results.open("a+", encoding="utf-8") as file:
        file.seek(0)
        results = {result["model"]: result for result in map(json.loads, file)}
        pending = [name for name in MODELS if name not in results or "failed" in results[name]]
        for name in args.models or pending:
            results[name] = benchmark_model(name)
            print(json.dumps(results[name]), file=file, flush=True)
    selected_results = [results[name] for name in args.models or MODELS]
    print_results(selected_results)
    return int(any("failed" in result for result in selected_results))


if __name__ == "__main__":
    sys.exit(main())
