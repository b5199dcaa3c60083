// Turns a layout into SVG. Text from the model is only ever set as text, never as markup.

const drawing = document.getElementById("drawing");
const FAMILIES = {
  control: /^(if|while|loop|scan|taped_while)$/i,
  product: /conv(?!ert)|matmul|gemm|einsum|linear$(?<!quantizelinear)|attention|lstm|gru|rnn/i,
  activation: /elu|sigmoid|tanh|swish|silu|softplus|erf|clip|mish/i,
  reduction: /pool|reduce|norm|softmax|lrn|argm|topk/i,
  arithmetic: /^(add|sub|mul|div|true_div|real|pow|r?sqrt|exp$|log|neg|bias|square)/i,
};

function shape(parent, tag, attributes, text) {
  const element = document.createElementNS(drawing.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function drawInside(parent, box) {
  for (const child of box.children) {
    const group = shape(parent, "g", {
      transform: `translate(${child.corner.x} ${child.corner.y})`,
    });
    const { width, height } = child.layout;
    if (child.isOpen) shape(group, "rect", { class: "frame", width, height, rx: 8 });
    // Wires pass beneath a header, but Tab should reach it before what it holds.
    if (child.isOpen) for (const route of child.layout.routes) drawRoute(group, route);
    drawFace(group, child);
    if (child.isOpen) drawInside(group, child);
  }
}

/** A closed box, or the header of an open one. */
function drawFace(group, box) {
  const { width, caption } = box.layout;
  const height = box.isOpen ? HEADER : box.layout.height;
  const family = Object.keys(FAMILIES).find((name) => FAMILIES[name].test(box.op)) ?? "other";
  const look = { node: family, end: "end" }[box.kind] ?? "fold";
  const face = shape(group, "g", { class: `face ${look}`, tabindex: 0, role: "button" });
  face.box = box;
  face.classList.toggle("open", !!box.isOpen);
  face.classList.toggle("skipped", wasSkipped(box));
  if (box.children.length) face.setAttribute("aria-expanded", !!box.isOpen);
  shape(face, "title", {}, [heading(box), box.name].filter(Boolean).join("\n"));
  const rx = box.kind === "end" ? height / 2 : 7;
  if (box.kind === "stack" && !box.isOpen) {
    for (const x of [7, 3.5]) shape(face, "rect", { class: "card", x, y: x, width, height, rx });
  }
  shape(face, "rect", { class: "card", width, height, rx });
  if (box.kind === "node") {
    shape(face, "rect", { class: "stripe", x: 4, y: 7, width: 3, height: height - 14, rx: 1.5 });
  }
  const place = box.kind === "end" ? { x: width / 2, "text-anchor": "middle" } : { x: 13 };
  shape(face, "text", { class: "op", y: 18.5, ...place }, caption.title);
  caption.lines.forEach((line, i) =>
    shape(face, "text", { class: "small", x: 13, y: 34 + 15 * i }, line),
  );
  if (!caption.time) return;
  shape(face, "text", { class: "time", x: width - 10, y: 18 }, caption.time);
  if (box.isOpen) return;
  // A full bar is the whole run.
  const length = ((width - 23) * box.total.seconds) / diagram.seconds;
  shape(face, "rect", { class: "bar", x: 13, y: height - 4, width: length, height: 2, rx: 1 });
}

function drawRoute(parent, route) {
  const { points, to, label, labelAt } = route;
  const curves = points.slice(1).map((b, i) => {
    const middle = (points[i].y + b.y) / 2;
    return `C${points[i].x} ${middle} ${b.x} ${middle} ${b.x} ${b.y}`;
  });
  const d = `M${points[0].x} ${points[0].y}${curves.join("")}`;
  shape(parent, "path", { class: "wire", d }).route = route;
  if (to && !to.layout.entries.has(route.tensors[0])) {
    const { x, y } = points.at(-1);
    shape(parent, "path", { class: "arrow", d: `M${x} ${y}l-3.5 -6h7z` }).route = route;
  }
  if (label) shape(parent, "text", { class: "shape", x: labelAt.x, y: labelAt.y + 4 }, label);
}

function faceOf(box) {
  return [...drawing.querySelectorAll(".face")].find((face) => face.box === box);
}

/** Marks the selected box with its wires, and the matches, or the closed boxes that hold them. */
function highlight(selected, matches) {
  const shown = (box) => pathTo(box).find((at) => !at.isOpen) ?? box;
  const found = new Set(matches.map(shown));
  const touched = new Set(selected && [...selected.reads, ...selected.writes, selected.becomes]);
  const outer = new Set(selected ? pathTo(selected) : []);
  for (const face of drawing.querySelectorAll(".face")) {
    face.classList.toggle("selected", !!selected && face.box === shown(selected));
    face.classList.toggle("found", found.has(face.box));
  }
  for (const element of drawing.querySelectorAll(".wire, .arrow")) {
    const { to, tensors } = element.route;
    const isOnItsWay = (tensor) => tensor.writer === selected || !to || outer.has(to);
    element.classList.toggle(
      "lit",
      tensors.some((x) => touched.has(x) && isOnItsWay(x)),
    );
  }
}
