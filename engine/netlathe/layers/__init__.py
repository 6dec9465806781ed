"""Layers and losses that work in any PyTorch code."""

from netlathe.layers.disturb_label import DisturbLabelLoss
from netlathe.layers.inverted_residual import InvertedResidual
from netlathe.layers.volterra import VolterraConv2d

__all__ = ["DisturbLabelLoss", "InvertedResidual", "VolterraConv2d"]
