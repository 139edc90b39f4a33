"""Real SIGINTs at random moments of a run whose batches change shape. It needs a Unix.

The run goes on after each, by `fit` and by `step` in turns, and must end bit-equal to an unbroken one.

python benchmarks/interrupts.py [count]
"""

import itertools
import sys

import numpy as np
from measuring import HERE

sys.path.append(str(HERE.parent / "tests"))
from interrupting import changing_batches, ends, new_run, storm, unbroken_run
from support import weights

BATCHES = changing_batches([(8, 5), (8, 7), (3, 7), (8, 200), (8, 5), (5, 300), (1, 2)])


def main(count):
    session, turns = new_run(), itertools.count()

    def remaining():
        first = len(session.history.loss)
        return (BATCHES[at % len(BATCHES)] for at in range(first, first + 1000))

    def go_on():
        if next(turns) % 2:
            session.fit(remaining(), progress=False)
        else:
            for x, y in remaining():
                session.step(x, y)
                session.predict(x)

    session.step(*BATCHES[0]), session.predict(BATCHES[0][0])  # Or no try would outlast the compiling.
    found = storm(session, None, count, work=go_on)
    print(", ".join(f"{name}: {number:,}" for name, number in found.items()))
    steps = len(session.history.loss)
    unbroken = unbroken_run(BATCHES, steps)
    ours, theirs = weights(session.model), weights(unbroken.model)
    equal = list(session.history.loss) == list(unbroken.history.loss) and all(
        np.array_equal(ours[name], theirs[name]) for name in ours
    )
    print(
        f"After {steps:,} steps, losses and weights {'equal' if equal else 'DIFFER FROM'} an unbroken run's."
    )
    works = ends(lambda: (session.start(BATCHES), session.wait())) and len(session.history.loss) > steps
    print(f"A background run afterwards {'trains' if works else 'IS STUCK'}.")
    return equal and works and found.keys() <= {"interrupts", "swallowed by Python in a finalizer"}


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 5_000))
