"""PyTorch modules on ONNX Runtime."""
