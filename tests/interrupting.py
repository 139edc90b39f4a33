"""Sends real SIGINTs at random moments of `fit`. A test and a benchmark share this."""

import random
import signal
import threading
from collections import Counter

import numpy as np

import ortlab


def ends(call, seconds=60):
    """Whether another thread can make this call, which it cannot if a lock was left held."""
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def storm(session, data, count, seed=0, longest=3e-3):
    """Counts the interrupts, and the faults that they left. Each comes within `longest` seconds."""
    chance, found = random.Random(seed), Counter()
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.SIGALRM: signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT)),
    }
    try:
        for _ in range(count):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + chance.random() * longest)
                session.fit(data, data, epochs=100, progress=False)
                signal.setitimer(signal.ITIMER_REAL, 0)
                found["swallowed by Python in a finalizer"] += 1
            except KeyboardInterrupt:
                found["interrupts"] += 1
            history = session.history
            checks = {
                "still running": session.status in ("running", "paused"),
                "lock held": not ends(lambda: next(iter(session.model.parameters.values())).value),
                "half a step": len(history.loss) != len(history.lr),
                "handler replaced": signal.getsignal(signal.SIGINT) is not signal.default_int_handler,
            }
            if faults := [name for name, failed in checks.items() if failed]:
                return found + Counter(faults)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return found


def small_run():
    x = np.random.default_rng(0).standard_normal((64, 4), np.float32)
    session, data = ortlab.Session(ortlab.toys.mlp([4, 8, 3]), threads=1), (x, x[:, :3].argmax(1))
    session.fit(data, data, progress=False)
    return session, data
