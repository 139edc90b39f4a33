"""The one seam through which models and sessions reach the drawing and widget layers."""

import importlib
import sys
from typing import Any


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def presenter() -> Any:
    """The module that turns models and sessions into pictures, imported on first use."""
    return importlib.import_module("ortlab.widgets.presenter")
