"""PyTorch modules on ONNX Runtime."""

from ortlab.exporter.running import import_torch

import_torch()  # Every module here needs it, and this says what to install.
