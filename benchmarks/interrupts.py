"""Real SIGINTs at random moments of `fit`, on one session. It needs a Unix, and about a minute.

python benchmarks/interrupts.py [count]
"""

import sys

from measuring import HERE

sys.path.append(str(HERE.parent / "tests"))
from interrupting import ends, small_run, storm

if __name__ == "__main__":
    session, data = small_run()
    found = storm(session, data, int(sys.argv[1]) if len(sys.argv) > 1 else 20_000)
    print(", ".join(f"{name}: {count:,}" for name, count in found.items()))
    steps = len(session.history.loss)
    works = (
        ends(lambda: (session.start(data, epochs=2), session.wait())) and len(session.history.loss) > steps
    )
    print(f"A background run afterwards {'trains' if works else 'is stuck'}.")
