// Pans and zooms the picture inside `stage`. A plain wheel scrolls the notebook until the stage has the focus.

function viewport(stage) {
  const [LEAST, MOST, READABLE, PADDING] = [0.05, 4, 0.85, 8];
  let [x, y, scale, touched, drag] = [0, 0, 1, false, null];
  const picture = () => stage.querySelector(":scope > svg");
  const size = () => ["width", "height"].map((name) => Number(picture().getAttribute(name)));

  function apply() {
    picture().style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    stage.classList.toggle("far", scale < READABLE); // The edges' labels go when they could not be read.
  }

  function pan(dx, dy) {
    const [width, height] = size();
    x = Math.min(Math.max(x + dx, 60 - width * scale), stage.clientWidth - 60);
    y = Math.min(Math.max(y + dy, 60 - height * scale), stage.clientHeight - 60);
    touched = true;
    apply();
  }

  function zoom(factor, atX = stage.clientWidth / 2, atY = stage.clientHeight / 2) {
    factor = Math.min(Math.max(scale * factor, LEAST), MOST) / scale;
    scale *= factor;
    pan((x - atX) * (factor - 1), (y - atY) * (factor - 1));
  }

  function fit(least = LEAST) {
    if (!stage.clientWidth) return;
    const [width, height] = size();
    scale = Math.max(Math.min(stage.clientWidth / width, (stage.clientHeight - PADDING) / height, 1.1), least);
    x = (stage.clientWidth - width * scale) / 2;
    y = Math.max((stage.clientHeight - height * scale) / 2, 0);
    touched = false;
    apply();
  }

  // Fits, unless the user has moved the picture or the text would get too small.
  const settle = () => (touched ? apply() : fit(READABLE));

  function reveal(element) {
    const [own, all] = [element.getBoundingClientRect(), stage.getBoundingClientRect()];
    // What shows in part moves no further than it must.
    const shift = (start, end, low, high) => {
      if (start >= low && end <= high) return 0;
      if (end - start > high - low) return low - start + 16;
      if (end > low && start < high) return start < low ? low - start + PADDING : high - end - PADDING;
      return (low + high - start - end) / 2;
    };
    const [dx, dy] = [shift(own.left, own.right, all.left, all.right), shift(own.top, own.bottom, all.top, all.bottom)];
    if (dx || dy) pan(dx, dy);
  }

  stage.addEventListener("pointerdown", (event) => (drag = event.button ? null : { moved: 0 }));
  stage.addEventListener("pointermove", (event) => {
    if (!drag || !event.buttons) return;
    drag.moved += Math.abs(event.movementX) + Math.abs(event.movementY);
    if (drag.moved < 5) return;
    stage.setPointerCapture(event.pointerId);
    pan(event.movementX, event.movementY);
  });
  stage.addEventListener("wheel", (event) => {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && focused() !== stage) return;
    event.preventDefault();
    const { left, top } = stage.getBoundingClientRect();
    if (zooms) zoom(Math.exp(-Math.max(Math.min(event.deltaY, 25), -25) / 100), event.clientX - left, event.clientY - top);
    else pan(-event.deltaX, -event.deltaY);
  }, { passive: false });

  // `hold` keeps the picture where it is when the stage changes its size.
  const hold = () => (touched = true);
  return { hold, pan, zoom, fit, settle, reveal, dragged: () => drag?.moved >= 5, forget: () => (touched = false), touched: () => touched };
}
