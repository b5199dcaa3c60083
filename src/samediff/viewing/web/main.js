// What the pointer and the keys do.

const canvas = document.getElementById("canvas");
const searchBox = document.getElementById("search");
const MARGIN = 40;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// `match` is the place among the matches from which Enter goes on.
const view = { zoom: 1, selected: undefined, matches: [], match: -1 };

function redraw() {
  drawing.replaceChildren();
  if (root.children.length) {
    layOut(root);
    for (const route of root.layout.routes) drawRoute(drawing, route);
    drawInside(drawing, root);
  }
  const { width, height } = root.layout ?? { width: 0, height: 0 };
  view.size = { width: width + 2 * MARGIN, height: height + 2 * MARGIN };
  drawing.setAttribute("viewBox", `${-MARGIN} ${-MARGIN} ${view.size.width} ${view.size.height}`);
  scale();
  highlight(view.selected, view.matches);
}

function scale() {
  drawing.setAttribute("width", view.size.width * view.zoom);
  drawing.setAttribute("height", view.size.height * view.zoom);
}

/** Zooms about a point of the window, by default the middle of the canvas. */
function zoomTo(zoom, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const before = drawing.getBoundingClientRect();
  view.zoom = Math.max(0.03, Math.min(zoom, 3));
  scale();
  const after = drawing.getBoundingClientRect();
  const growth = after.width / before.width;
  canvas.scrollBy(
    after.left + (x - before.left) * growth - x,
    after.top + (y - before.top) * growth - y,
  );
}

function fit(leastZoom = 0) {
  const ratios = [canvas.offsetWidth / view.size.width, canvas.offsetHeight / view.size.height];
  zoomTo(Math.max(leastZoom, Math.min(1, 0.99 * Math.min(...ratios))));
}

function showStart() {
  redraw();
  fit(0.85);
  canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
}

/** Scrolls the canvas alone: `scrollIntoView` would move a notebook around it too. */
function centre(box) {
  const { left, top, width, height } = faceOf(box).getBoundingClientRect();
  canvas.scrollBy(
    left + (width - canvas.clientWidth) / 2,
    top + (height - canvas.clientHeight) / 2,
  );
}

function select(box) {
  view.selected = box;
  if (view.matches.includes(box)) view.match = view.matches.indexOf(box);
  show(box ? details(box) : searchBox.value.trim() ? results(view.matches) : overview());
  highlight(box, view.matches);
}

function reveal(box) {
  const path = pathTo(box);
  for (const outer of path.slice(0, -1)) setOpen(outer, true);
  view.zoom = Math.max(view.zoom, 0.85);
  redraw();
  centre(path.at(-1));
  select(box);
}

function search(query) {
  searchBox.value = query;
  [view.matches, view.match] = [matching(query), -1];
  select(undefined);
}

function goToMatch(step) {
  const count = view.matches.length;
  if (count) reveal(view.matches.at((Math.max(view.match, step < 0 ? 0 : -1) + step) % count));
}

/** Scrolls as little as shows all of an open box or, of one that is too large, its top. */
function bringIntoView(box) {
  const frame = faceOf(box).parentNode.getBoundingClientRect();
  const shift = (start, end, room) => Math.min(Math.max(0, end + 12 - room), start - 12);
  const isTooWide = frame.width + 24 > canvas.clientWidth;
  canvas.scrollBy(
    isTooWide
      ? (frame.left + frame.right - canvas.clientWidth) / 2
      : shift(frame.left, frame.right, canvas.clientWidth),
    shift(frame.top, frame.bottom, canvas.clientHeight),
  );
}

/** Opens a box, and what one would open next: a loop's body, or small branches. */
function unfold(box) {
  setOpen(box, true);
  const folds = box.children.filter((child) => child.children.length);
  if (box.kind !== "node") return;
  for (const child of folds) {
    const isSmallBranch = child.kind === "branch" && child.total.nodes <= 20;
    if (isSmallBranch || (child.kind === "node" && folds.length === 1)) unfold(child);
  }
}

function activate(face) {
  const { box } = face;
  if (box.children.length) {
    const before = face.getBoundingClientRect();
    if (box.isOpen) setOpen(box, false);
    else unfold(box);
    redraw();
    // Its top stays under the pointer, as far as there is room.
    const after = faceOf(box).getBoundingClientRect();
    canvas.scrollBy(
      (after.left + after.right - before.left - before.right) / 2,
      after.top - before.top,
    );
    if (box.isOpen) bringIntoView(box);
    faceOf(box).focus({ preventScroll: true });
  }
  select(box);
}

let dragged = 0;
canvas.addEventListener("pointerdown", () => (dragged = 0));
canvas.addEventListener("pointermove", (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  dragged += Math.hypot(event.movementX, event.movementY);
  canvas.scrollBy(-event.movementX, -event.movementY);
});
canvas.addEventListener("click", (event) => {
  if (dragged > 4) return;
  const face = event.target.closest(".face");
  visit(() => (face ? activate(face) : select(undefined)));
});
canvas.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const step = Math.max(-30, Math.min(event.deltaY, 30));
    zoomTo(view.zoom * Math.exp(-step / 150), event.clientX, event.clientY);
  },
  { passive: false },
);

searchBox.addEventListener("input", () => search(searchBox.value));
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (key === "Escape") {
    searchBox.blur();
    visit(() => search(""));
  } else if (key === "Enter" && target.box) visit(() => activate(target));
  else if (key === "Enter" && target.tagName !== "BUTTON") {
    visit(() => goToMatch(event.shiftKey ? -1 : 1));
  } else if (key in ARROWS && target !== searchBox) {
    event.preventDefault();
    canvas.scrollBy(...ARROWS[key].map((step) => 60 * step));
  } else if (key === "/" && target !== searchBox) {
    event.preventDefault();
    searchBox.select();
  }
});

const buttons = {
  "zoom-in": () => zoomTo(view.zoom * 1.3),
  "zoom-out": () => zoomTo(view.zoom / 1.3),
  fit: () => fit(),
  fold: () => {
    for (const box of boxes) setOpen(box, false);
    showStart();
  },
};
for (const [id, action] of Object.entries(buttons)) {
  document.getElementById(id).addEventListener("click", action);
}

// A model that is one conditional, or one loop, would otherwise be a single box.
const [only, ...others] = root.children.filter((box) => box.children.length);
if (only?.kind === "node" && !others.length && root.children.length < 12) unfold(only);
showStart();
select(undefined);
