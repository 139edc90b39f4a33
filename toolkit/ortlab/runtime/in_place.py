import sys

from ortlab.runtime import executable, threads

threads.job = lambda graph, inputs, outputs: executable.shared(graph).job(inputs, outputs)  # type: ignore
sys.modules[__name__] = threads
