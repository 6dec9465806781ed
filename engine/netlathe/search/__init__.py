"""The architecture search: its state, score model, budget policy, samplers and model selection."""
