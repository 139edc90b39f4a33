"""The only code that imports onnxruntime."""
