"""Pure ONNX work: reading files, telling weights from constants, naming them, and writing files."""
