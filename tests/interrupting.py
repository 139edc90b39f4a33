"""Sends real SIGINTs, at random or at chosen moments. Tests and a benchmark share this."""

import itertools
import random
import signal
import sys
import threading
from collections import Counter

import numpy as np

import ortlab
from support import graph, normal


def ends(call, seconds=60):
    """Whether another thread can make this call, which it cannot if a lock was left held."""
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def interrupted(call, moment):
    """Interrupts `call` at the given one of the moments where Python looks for signals: where a function
    begins, and where a C function returns. False if the call has fewer."""
    moments = itertools.count()

    def count(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def storm(session, data, count, seed=0, longest=3e-3, work=None):
    """Counts the interrupts, and the faults that they left. Each comes within `longest` seconds of the
    start of `work`, which by default fits to `data`."""
    work = work or (lambda: session.fit(data, data, epochs=100, progress=False))
    chance, found = random.Random(seed), Counter()
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.SIGALRM: signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT)),
    }
    try:
        for _ in range(count):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + chance.random() * longest)
                work()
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


def pooling_model(dropout=False):
    """It takes any number of samples, of any length."""
    text = f"""g (float[batch, length, 3] x) => (float[batch, 2] logits) {{
        p = MatMul(x, w)  t = Tanh(p)  h = {"Dropout(t, ratio, on)" if dropout else "Identity(t)"}
        m = ReduceMean<keepdims=0>(h, axes)  logits = MatMul(m, v) }}"""
    switches = {"ratio": np.float32(0.2), "on": np.array(True)} if dropout else {}
    return ortlab.load(graph(text, w=normal(3, 4), v=normal(4, 2), axes=np.array([1]), **switches))


def changing_batches(shapes):
    return [(x := normal(rows, length, 3) * 3, (x[:, 0, 0] > 0).astype(np.int64)) for rows, length in shapes]


def new_run(accumulate=1):
    return ortlab.Session(pooling_model(dropout=True), optimizer="adam", accumulate=accumulate, threads=1)


def unbroken_run(batches, steps, accumulate=1):
    session = new_run(accumulate)
    for batch in itertools.islice(itertools.cycle(batches), steps):
        session.step(*batch)
    return session
