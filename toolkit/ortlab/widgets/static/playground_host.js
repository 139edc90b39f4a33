export default widget("ortlab-host", ({ get, send, part }) => {
  const ontoggle = ({ target }) => send("code", { is_open: target.open });
  const code = h("details", { class: "ortlab-fold", hidden: !get("_shows_code"), ontoggle }, h("summary", {}, "Code"), part("code"));
  return h("div", { class: "ortlab-column" }, part("controls"), part("view"), part("curves"), code);
});
