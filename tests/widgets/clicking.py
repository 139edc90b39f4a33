"""A Workbench's controller with no widget, and the messages that a page sends to a view."""

import numpy as np

import ortlab
from ortlab.apps.file_access import FileAccess
from ortlab.apps.setup import Setup
from ortlab.apps.workbench import Controller


def click(view, action, *buffers, **details):
    """Returns the error that the view then shows."""
    view._received(None, {"action": action, **details}, list(buffers))
    return view.error


def part(bench, name):
    return bench._parts[name]


def empty_controller(root=None, epochs=2, keep_bytes=2**20):
    settings = {"epochs": epochs, "batch_size": 16, "shuffle": True, "callbacks": None}
    controller = Controller(FileAccess(root), settings, keep_bytes)
    return controller, Setup(controller, None, dict)


def train(controller):
    controller.working.runner.start()
    controller.working.session.wait()


def write_points(folder, rows=80):
    """`points.csv`, whose last column is the class, and two models for it."""
    x = np.random.default_rng(0).normal(size=(rows, 4)).round(4)
    lines = [",".join([*map(str, row), "abc"[row[:3].argmax()]]) for row in x]
    (folder / "points.csv").write_text("\n".join(["p,q,r,s,label", *lines]))
    for name, width in (("narrow", 6), ("wide", 12)):
        ortlab.toys.mlp([4, width, 3], "relu").save(folder / f"{name}.onnx")
