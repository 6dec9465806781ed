"""Whether Torch-Pruning, configured as in its README, halves a module's multiply-adds."""

import copy
import signal

import torch
import torch_pruning as tp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

# (pruning_ratio, round_to). The first is the README's; the others are fallbacks.
PRUNER_SETTINGS = ((0.5, 8), (0.5, None), (0.75, 8))
TIMEOUT_SECONDS = 20


def run_torch_pruning(module, images, class_count):
    """Return the lowest remaining fraction of multiply-adds, or a short failure message."""
    original_flops = _count_flops(module, images)
    outcomes = []
    for pruning_ratio, round_to in PRUNER_SETTINGS:
        signal.signal(signal.SIGALRM, _raise_timeout)
        signal.alarm(TIMEOUT_SECONDS)
        try:
            outcome = _prune_module(
                copy.deepcopy(module), images, class_count, pruning_ratio, round_to, original_flops
            )
        except TimeoutError:
            outcomes.append(f"over {TIMEOUT_SECONDS} s")
            break
        finally:
            signal.alarm(0)
        outcomes.append(outcome)
        if is_halved(outcome):
            break
    fractions = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    return min(fractions, default=outcomes[0])


def is_halved(outcome):
    """Return True if an outcome of `run_torch_pruning` is a fraction of at most one half."""
    return not isinstance(outcome, str) and outcome <= 0.5


def _prune_module(module, images, class_count, pruning_ratio, round_to, original_flops):
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    attention_layers = [layer for layer in module.modules() if hasattr(layer, "qkv")]
    failure_message = "error while pruning"
    try:
        tp.pruner.BasePruner(
            module,
            images,
            tp.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=pruning_ratio,
            round_to=round_to,
            ignored_layers=[layer for layer in layers if len(layer.weight) == class_count],
            num_heads={layer.qkv: layer.num_heads for layer in attention_layers},
        ).step()
        failure_message = "result does not run"
        assert module(images).shape == (len(images), class_count)
        return _count_flops(module, images) / original_flops
    except TimeoutError:
        raise
    except Exception:
        return failure_message


@torch.no_grad()
def _count_flops(module, images):
    with FlopCounterMode(display=False) as counter:
        module(images)
    return counter.get_total_flops()


def _raise_timeout(*_):
    raise TimeoutError
