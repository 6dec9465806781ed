"""The training loop, with its augmentation, distillation, optimizers and hyperparameter tuning."""
