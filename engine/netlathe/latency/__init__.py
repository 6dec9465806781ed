"""Latency and memory of a model on the job's target: measurement, cost tables, the cost model.

Only `cuda` and `cost_model` import torch, so that `netlathe measure` runs on a device without it.
"""
