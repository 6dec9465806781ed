"""Model export: bundles, ONNX, int8 quantization and the generated predict script."""
