// Messages that the kernel answers, and a sign for those that take long. Its side is tickets.py.

const PATIENCE = 400; // Milliseconds before the sign shows.

function tickets({ get, send, watch, onCleanup }) {
  const unanswered = []; // Pairs of a ticket and what to do then, oldest first.
  const busy = h("span", { class: "faint small busy", "aria-live": "polite" });
  let timer = null;
  watch(["answered"], () => {
    unanswered.splice(0, unanswered.findIndex(([ticket]) => ticket === get("answered")) + 1).forEach(([, then]) => then?.());
    if (unanswered.length) return;
    clearTimeout(timer);
    [timer, busy.textContent] = [null, ""];
  });
  onCleanup(() => clearTimeout(timer));
  function ask(action, details, then) {
    const ticket = Math.random().toString(36);
    unanswered.push([ticket, then]);
    timer ??= setTimeout(() => (busy.textContent = "Working…"), PATIENCE);
    send(action, { ...details, ticket });
  }
  return { ask, busy };
}
