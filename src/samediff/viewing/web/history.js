// The browser's Back and Forward walk through what was looked at. A notebook keeps its own history.

const ownsHistory = window === top;

function snapshot() {
  return {
    open: boxes.filter((box) => box.isOpen).map((box) => box.id),
    selected: view.selected?.id,
    query: searchBox.value,
    zoom: view.zoom,
    scroll: [canvas.scrollLeft, canvas.scrollTop],
  };
}

/** Does `action` as one step of the history. */
function visit(action) {
  const before = snapshot();
  action();
  if (!ownsHistory || JSON.stringify(before) === JSON.stringify(snapshot())) return;
  history.replaceState(before, "");
  history.pushState(snapshot(), "");
}

addEventListener("popstate", ({ state }) => {
  if (!state) return;
  const open = new Set(state.open);
  for (const box of boxes) setOpen(box, open.has(box.id));
  view.zoom = state.zoom;
  redraw();
  canvas.scrollTo(...state.scroll);
  search(state.query);
  select(boxes[state.selected]);
});
