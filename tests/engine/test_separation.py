"""Class separation, and the plans of the paper's stretch-and-split rule."""

import pytest
import torch

from netlathe.plan import Split, Stretch
from netlathe.report import LayerSeparation
from netlathe.search.paper_planner import plan_separation_edits, sweep_lambdas
from netlathe.search.separation import (
    compute_factors,
    compute_separation_fractions,
    measure_separation,
)
from netlathe.surgery.apply import edit_structure
from netlathe.surgery.batch_norm import fold_norms

PAPER_OPERATIONS = ["stretch", "split"]


def make_correlation_matrix(ab, ac, bc):
    return torch.tensor([[1, ab, ac], [ab, 1, bc], [ac, bc, 1]])


def make_uniform_separation(network, p, q, xi):
    convs = [name for name in network.weighted_layers if name != "head"]
    fields = {"p": p, "q": q, "xi": xi, "stretch": 1, "split": 1, "correlation": []}
    return [LayerSeparation(layer=name, convs=[name], **fields) for name in convs]


def test_factors_match_a_worked_example():
    # Three classes: each pair whose correlation changes is 2 of the 9 entries.
    fractions = compute_separation_fractions(
        [
            make_correlation_matrix(0.9, 0.9, 0.9),  # the input
            make_correlation_matrix(0.8, 0.8, 0.95),  # two decrease, one increases: p=4/9, q=2/9
            make_correlation_matrix(0.9, 0.9, 0.7),  # one decreases, two increase: p=2/9, q=4/9
            make_correlation_matrix(0.5, 0.5, 0.5),  # all decrease: p=6/9, q=0
            make_correlation_matrix(0.5, 0.4, 0.5),  # one decreases: p=2/9, q=0
        ]
    )
    # xi: the mean p of stages 2 and 3; that of stage 3; then, with none left, the last stage's p.
    expected_ninths = [(4, 2, 4), (2, 4, 6), (6, 0, 2), (2, 0, 2)]
    assert fractions == [pytest.approx(tuple(n / 9 for n in row)) for row in expected_ninths]

    # xi p = 16, 12, 12 and 4 over 81; xi q = 8, 24, 0 and 0 over 81. The second has p < q.
    expected_factors = {
        0.25: [(1, 1), (1, 2), (1, 1), (1, 1)],
        0.125: [(1.125, 1), (1, 4), (1.125, 1), (1, 1)],
        0.0625: [(1.1875, 2), (1, 16), (1.125, 1), (1, 1)],
        0.3: [(1, 1)] * 4,
    }
    for lambda_, expected in expected_factors.items():
        assert [compute_factors(*stage, lambda_) for stage in fractions] == expected


def test_first_and_last_convolutions_are_not_edited(get_tiny_network):
    network = fold_norms(get_tiny_network("grouped"))[0]
    separation = make_uniform_separation(network, 0.6, 0.3, 0.9)
    assert plan_separation_edits(network, separation, 0.25, PAPER_OPERATIONS) == (
        Stretch(layer="middle.0", factor=1.5),
        # mix.0 shares its channels with the last convolution.
        Stretch(layer="block.branch.0.0", factor=1.5),
        Split(layer="mix.0", groups=2),
        Split(layer="block.branch.0.0", groups=2),
    )


def test_every_plan_of_a_lambda_sweep_applies(topology, get_tiny_network):
    network = fold_norms(get_tiny_network(topology))[0]
    plans = sweep_lambdas(
        network, make_uniform_separation(network, 0.5, 0.4, 0.7), PAPER_OPERATIONS, 100
    )
    operation_sets = [{edit.op for edit in edits} for edits in plans]
    assert set(PAPER_OPERATIONS) in operation_sets and {"split"} in operation_sets
    for edits in plans:
        assert edit_structure(network, edits, {}).network.sample_shapes[network.outputs[0]] == (7,)


def test_residual_block_is_one_stage(get_tiny_network, load_digits_dataset, device):
    train_split = load_digits_dataset(device).get_split("train")
    network = get_tiny_network("residual").to(device)
    analysis = measure_separation(network, train_split, train_split.sample_balanced_indices(200, 0))
    assert [len(stage.convs) for stage in analysis.separation] == [1, 3, 1, 2]
    for stage in analysis.separation:
        assert 0 < stage.p + stage.q <= 0.9 + 1e-9  # the diagonal never changes
        assert torch.tensor(stage.correlation).diagonal().tolist() == [1] * 10
