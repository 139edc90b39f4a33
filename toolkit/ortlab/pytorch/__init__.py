"""PyTorch modules on ONNX Runtime."""

from ortlab.torch_export.running import import_torch

import_torch()  # Every module here needs it, and this says what to install.
