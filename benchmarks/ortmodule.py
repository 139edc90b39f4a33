"""ORTModule's own share of a forward call. `training.py` times its whole steps.

python benchmarks/ortmodule.py
"""

import statistics
import time
from unittest import mock

import workloads

import ortlab
from ortlab.runtime.executable import Executable


def overhead(module, x):
    """A forward call, less the time that it spends in the runtime."""
    wrapper, run, shares, inside = ortlab.ORTModule(module), Executable._run, [], []

    def timed(*arguments):
        started = time.perf_counter()
        results = run(*arguments)
        inside.append(time.perf_counter() - started)
        return results

    with mock.patch.object(Executable, "_run", timed):
        for _ in range(3000):
            started = time.perf_counter()
            wrapper(x)
            shares.append(time.perf_counter() - started - inside[-1])
    return 1000 * statistics.median(shares)


if __name__ == "__main__":
    module, (x,), _ = workloads.make("tiny")
    print(f"On the smallest MLP, the wrapper's own share of a forward call is {overhead(module, x):.2f} ms.")
