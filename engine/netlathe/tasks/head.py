"""A network's head: identify its task, replace it, or fit it as a linear probe."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.graph.layers import (
    BatchNorm,
    Constant,
    WeightedLayer,
    rebuild_from_filters,
    rebuild_layer,
)
from netlathe.graph.network import Network, Node, Ref, make_layer_node, make_unique_name
from netlathe.graph.weighted import get_adapter
from netlathe.spec import TaskName
from netlathe.tasks.logits import convert_to_logits, is_raw_prediction
from netlathe.tasks.task import OutputIndices, Task

DETECTOR_OUTPUT = "ssd:rows"  # the name of a detector's last node
BOX_COLUMN_COUNT = 8  # in a detector's rows, before the logits
PROBE_ITERATIONS = 40
PROBE_L2_PENALTY = 10.0  # relative to the loss of one image


def extract_logits_network(
    network: Network, task: TaskName | None = None, class_counts: Collection[int] = ()
) -> Network:
    """Return the network with only its main output, as logits in the standard form.

    The main output is the deepest with one of `class_counts` classes, or else the first. `task`
    is the dataset's. A segmenter's logits have the input's size.
    """
    if network.outputs[0] == DETECTOR_OUTPUT:
        return network.extract_subgraph([DETECTOR_OUTPUT])
    tensor_names = [name for name in network.outputs if name in network.sample_shapes]
    outputs = (network.extract_subgraph([name]) for name in tensor_names)
    branches = [convert_to_logits(x, task, class_counts) for x in outputs if x.weighted_layers]
    dense_prediction_task = task if task in ("segmentation", "detection") else None
    heads = [
        branch
        for branch in branches
        if count_classes(branch) in class_counts
        and (not task or detect_dense_prediction_task(branch) == dense_prediction_task)
    ]
    # Beside full logits, a single value is a confidence or a predicted index.
    return max(
        heads, key=lambda x: (count_classes(x) != 1, len(x.weighted_layers)), default=branches[0]
    )


def check_head_supported(network: Network, task: TaskName) -> None:
    """Raise InputError if the network's head has an unknown form, or is for another `task`."""
    shape = network.sample_shapes[network.outputs[0]]
    model_task = detect_dense_prediction_task(network)
    is_detection_map = task == "detection" and len(shape) == 3 and is_raw_prediction(network)
    if model_task is None and (len(shape) not in (1, 3) or is_detection_map):
        raise InputError(
            f"the model's output has the shape (N, {', '.join(map(str, shape))}), as a YOLO "
            "or other detection head has. netlathe cannot keep such a head yet, and does not "
            "discard it: set model to a classifier, a segmenter or torchvision's SSD"
        )
    if model_task not in (None, task):
        raise InputError(
            f"the model is for {model_task}, and the dataset for {task}: set model to a "
            f"classifier, or to a model for {task}"
        )


def detect_dense_prediction_task(network: Network) -> TaskName | None:
    """Return "detection" or "segmentation", or None for a classifier or a backbone."""
    if network.outputs[0] == DETECTOR_OUTPUT:
        return "detection"
    is_per_pixel = network.sample_shapes[network.outputs[0]][1:] == network.input_shape[1:]
    return "segmentation" if is_per_pixel else None


def count_classes(network: Network) -> int | None:
    """Return the number of classes without a detector's background, or None for a backbone."""
    shape, task = network.sample_shapes[network.outputs[0]], detect_dense_prediction_task(network)
    if task == "detection":
        return shape[1] - BOX_COLUMN_COUNT - 1
    return shape[0] if task or len(shape) == 1 else None


def select_head_classes(
    network: Network,
    heads: Sequence[str],
    indices: OutputIndices,
    num_classes: int,
    classes_first: bool,
) -> Network:
    """Return a copy whose `heads` predict the classes at `indices`, with a zero logit for None.

    A head has several output channels for each of its `num_classes` classes. They are contiguous
    if `classes_first`, and otherwise interleaved.
    """
    class_axis = 0 if classes_first else 1
    sizes = (num_classes, -1) if classes_first else (-1, num_classes)
    # The index `num_classes` selects an appended row of constants.
    row_indices = torch.tensor(
        [num_classes if index is None else index for index in indices], device=network.device
    )

    def select_rows(rows: Tensor, fill_value: float = 0.0) -> Tensor:
        rows = rows.unflatten(0, sizes)
        padding = torch.full_like(rows.narrow(class_axis, 0, 1), fill_value)
        padded = torch.cat([rows, padding], class_axis)
        return padded.index_select(class_axis, row_indices).flatten(0, 1)

    def select_channels(layer: nn.Module) -> nn.Module:
        if isinstance(layer, Constant):
            axis = int(torch.tensor(layer.shape).argmax())
            value = select_rows(layer.value.detach().movedim(axis, 0)).movedim(0, axis)
            selected = Constant([*value.shape], layer.dtype, layer.trainable).to(value.device)
            selected.load_state_dict({"value": value})
            return selected.train(layer.training)
        if isinstance(layer, WeightedLayer):
            filters = get_adapter(layer).get_filters()
            return rebuild_from_filters(layer, {key: select_rows(filters[key]) for key in filters})
        keys_filled_with_one = ("weight", "running_var") if isinstance(layer, BatchNorm) else ()
        state = {
            key: select_rows(value, key in keys_filled_with_one) if value.dim() else value
            for key, value in layer.state_dict().items()
        }
        return rebuild_layer(layer, state)

    try:
        names = [*heads, *_find_class_parameters(network, heads)] if classes_first else heads
        layers = {name: select_channels(network.layers_by_name[name]) for name in names}
        result = network.copy_with_changes(layers=layers)
        result.tensor_specs  # noqa: B018  (runs a forward pass)
    except RuntimeError as error:
        raise InputError(
            f"the classes of the model's last layers ({', '.join(heads)}) cannot be changed: set "
            "model to one that has the dataset's classes, or to a classifier"
        ) from error
    return result.copy()


def _find_class_parameters(network: Network, heads: Sequence[str]) -> list[str]:
    """Return the BatchNorms and stored tensors after `heads` that have one value per channel."""
    downstream = set(heads)
    channel_count = get_adapter(network.weighted_layers[heads[0]]).output_channels
    for name, node in network.nodes.items():
        if downstream.intersection(node.inputs):
            downstream.add(name)
    return [
        name
        for name, layer in network.layers_by_name.items()
        if (isinstance(layer, BatchNorm) and name in downstream)
        or (
            isinstance(layer, Constant)
            and max(layer.shape, default=0) == channel_count
            and downstream.issuperset(network.consumers[name])
        )
    ]


def attach_linear_head(network: Network, num_classes: int) -> Network:
    """Return the network with a zero-initialized linear head on its pooled features."""
    if count_classes(network) is not None:
        head_name = network.head
        features = network.nodes[head_name].inputs[0]
    else:  # a backbone that ends in feature maps
        head_name = make_unique_name("head", network.nodes)
        features = network.outputs[0]
    shape, nodes = network.sample_shapes[features], dict(network.nodes)
    if len(shape) not in (1, 3) or features not in nodes:
        raise InputError("the model does not end in image features: set model to a CNN classifier")
    if len(shape) == 3:
        args = {"self": Ref(features), "dim": [2, 3], "keepdim": False}
        features = make_unique_name(f"{head_name}:mean", nodes)
        nodes[features] = Node(features, "aten.mean.dim", args)
    nodes[head_name] = make_layer_node(head_name, features)
    head = nn.Linear(shape[0], num_classes, device=network.device).eval()
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    layers = {**network.layers_by_name, head_name: head}
    return Network(nodes.values(), layers, [head_name], network.input_shape)


def fit_linear_probe(
    features: Tensor,
    labels: Tensor,
    num_classes: int,
    task: Task,
    fixed_logits: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a linear probe: an L2-regularized logistic regression.

    `fixed_logits` is a mask of the classes that are not fitted, and (images, classes) logits to
    use for them.
    """
    mean = features.mean(0)
    scale = (features - mean).square().mean().sqrt() + 1e-12
    x = (features - mean) / scale
    weight = x.new_zeros(num_classes, x.shape[1], requires_grad=True)
    bias = x.new_zeros(num_classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=PROBE_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = x @ weight.T + bias
        if fixed_logits:
            logits = torch.where(*fixed_logits, logits)
        loss = task.compute_probe_loss(logits, labels)
        loss = loss + PROBE_L2_PENALTY / len(x) * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    return weight.detach() / scale, bias.detach() - weight.detach() @ mean / scale
