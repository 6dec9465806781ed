"""Model importers: timm, torchvision, hubs, checkpoints and ONNX files, to a module."""
