"""torch's ONNX exporter, for modules and for loss functions. Imports torch only when it is used."""
