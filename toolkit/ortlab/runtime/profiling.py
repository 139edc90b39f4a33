"""Reads the runtime's profiler."""

import json
import math
import shutil
import statistics
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from ortlab.base.errors import FileError
from ortlab.graph import walking


class Timed(NamedTuple):
    """`name` is that of the user's node. `on_host` is the operator, where the CPU handled a float tensor."""

    name: str
    phase: str
    milliseconds: float
    on_host: str


class Profiler:
    def __init__(self, model: ModelProto) -> None:
        folder = tempfile.mkdtemp(prefix="ortlab")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.prefix = str(Path(folder) / "profile")
        # Only the top graph counts: the time of a node with a body includes that of the nodes inside.
        self._nodes = {
            f"node{at}": (node.name.rpartition("#")[0], node.doc_string)
            for at, node in enumerate(model.graph.node)
            if "#" in node.name
        }
        # The runtime writes names into its JSON without escaping them.
        for at, node in enumerate(node for graph in walking.graphs(model.graph) for node in graph.node):
            node.name = f"node{at}"

    def finish(self, session: Any) -> list[Timed]:
        """Medians over all runs but the first, which allocates."""
        durations, on_host = defaultdict(list), {}
        try:
            events = json.loads(Path(session.end_profiling()).read_text("utf-8"))
        except (OSError, ValueError) as error:  # The runtime does not report a write that fails.
            raise FileError(
                f"The runtime could not write its whole profile into '{tempfile.gettempdir()}'. That disk is "
                "probably full: free some space, or set TMPDIR."
            ) from error
        for event in events:
            durations[event["name"]].append(event["dur"] / 1000)
            details = event.get("args", {})
            floats = (each["float"] for each in details.get("input_type_shape", ()) if "float" in each)
            if details.get("provider") == "CPUExecutionProvider" and any(
                math.prod(shape) > 1 for shape in floats
            ):
                on_host[event["name"]] = details["op_name"]
        return [
            Timed(name, phase, statistics.median(times[1:] or times), on_host.get(f"{key}_kernel_time", ""))
            for key, (name, phase) in self._nodes.items()
            if (times := durations.get(f"{key}_kernel_time"))
        ]
