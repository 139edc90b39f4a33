"""Firefox from PATH, driven over WebDriver BiDi. Playwright drives only its own build of Firefox."""

import contextlib
import itertools
import json
import subprocess
import time

import websocket

from chromium_driver import program


class Page:
    def __init__(self, connection):
        self._connection, self._numbers = connection, itertools.count(1)
        self._call("session.new", capabilities={})
        self._context = self._call("browsingContext.create", type="tab")["context"]
        self._call(
            "browsingContext.setViewport", context=self._context, viewport={"width": 1200, "height": 1400}
        )

    def goto(self, address):
        self._call("browsingContext.navigate", context=self._context, url=address, wait="interactive")

    def wait_for(self, expression):
        """Until the JavaScript gives something true, which is returned in BiDi's form."""
        deadline, target = time.monotonic() + 120, {"context": self._context}
        while True:
            answer = self._call(
                "script.evaluate", expression=f"({expression}) || null", target=target, awaitPromise=True
            )
            if answer["type"] == "success" and answer["result"]["type"] != "null":
                return answer["result"]
            assert time.monotonic() < deadline, (expression, answer)
            time.sleep(0.2)

    def find(self, selector, text):
        """The first element that shows, is enabled, and has this text in it."""
        return self.wait_for(
            f"[...document.querySelectorAll({json.dumps(selector)})]"
            f".find((each) => each.checkVisibility() && !each.matches(':disabled')"
            f" && each.textContent.includes({json.dumps(text)}))"
        )

    def click(self, text):
        """With the mouse."""
        origin = {"type": "element", "element": {"sharedId": self.find(".ortlab button", text)["sharedId"]}}
        moves = [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}]
        moves += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._call(
            "input.performActions",
            context=self._context,
            actions=[{"type": "pointer", "id": "mouse", "actions": moves}],
        )

    def _call(self, method, **params):
        number = next(self._numbers)
        self._connection.send(json.dumps({"id": number, "method": method, "params": params}))
        while (answer := json.loads(self._connection.recv())).get("id") != number:
            pass
        assert answer["type"] == "success", answer
        return answer["result"]


@contextlib.contextmanager
def firefox(profile):
    command = [
        program("firefox-esr", "firefox"),
        "--headless",
        "--no-remote",
        "--profile",
        profile,
        "--remote-debugging-port=0",
    ]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline, announcement = time.monotonic() + 120, profile / "WebDriverBiDiServer.json"
        while not (announcement.exists() and announcement.stat().st_size):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        address = f"ws://127.0.0.1:{json.loads(announcement.read_text())['ws_port']}/session"
        with contextlib.closing(
            websocket.create_connection(address, 120, suppress_origin=True)
        ) as connection:
            yield Page(connection)
    finally:
        process.terminate()
        process.wait(60)
