export default widget("ortlab-code", ({ get, watch }) => {
  const code = h("pre", { "aria-label": "Python" });
  const copy = h("button", { async onclick() {
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(get("text")); // A page without HTTPS has none, and keeps the selection.
  } }, "Copy");
  watch(["text"], () => (code.textContent = get("text")));
  return [
    h("header", {}, h("span", { class: "note" }, "This does the same again"), copy,
      h("button", { onclick: () => download("training.py", get("text"), "text/x-python") }, "Download")),
    code,
  ];
});
