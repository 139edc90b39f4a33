export default widget("ortlab-code", (tools) => {
  const { get, send, watch, onMessage } = tools;
  const code = h("pre", { "aria-label": "Python" });
  let asked = false; // Every page that shows this widget gets the answer.
  const deliver = async ({ how, text }) => {
    if (how === "download") return download("training.py", text, "text/x-python");
    code.textContent = text;
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(text); // A page without HTTPS has none, and keeps the selection.
  };
  const button = (how, label) => h("button", { onclick: once(() => (get("has_copies") ? ((asked = true), send("export", { how })) : deliver({ how, text: get("text") }))) }, label);
  onMessage((message) => asked && ((asked = false), deliver(message)));
  watch(["text"], () => (code.textContent = get("text")));
  return [h("header", {}, h("span", { class: "note" }, "This does the same again"), button("copy", "Copy"), button("download", "Download")), notice(tools), code];
});
