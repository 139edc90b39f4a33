"""The one seam through which models and sessions reach whatever draws them."""

import sys
from collections.abc import Callable
from typing import Any

presenter: Callable[[], Any]  # Gives the object that turns models and sessions into pictures.


def register(load_presenter: Callable[[], Any]) -> None:
    """It is called at each use, so that a script which shows nothing imports no drawing code."""
    global presenter
    presenter = load_presenter


def in_notebook() -> bool:
    """Whether this is a Jupyter kernel, as under JupyterLab, Voilà, VS Code and Colab."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")
