// Places boxes and wires. An open box is laid out by itself, and is then one large box in its
// parent, so that unfolding costs the same in a model of any size.

const HEADER = 28;
const PADDING = 16;
const BEND = 24;
const FONTS = { op: "600 13px system-ui, sans-serif", small: "11px system-ui, sans-serif" };
const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, font) {
  ruler.font = FONTS[font];
  return ruler.measureText(text).width;
}

/** What a box says: a title, a time beside it, and small lines below. */
function captionOf(box) {
  const { nodes, parameters, seconds } = box.total;
  const mark = box.children.length ? (box.isOpen ? "− " : "+ ") : "";
  const title = mark + clipped(heading(box), 32);
  const name = clipped(box.name ?? "", 30, true);
  const time = seconds ? (box.fusedWith?.length ? "≈ " : "") + duration(seconds) : "";
  if (box.kind === "end") return { title: name, time: "", lines: [] };
  if (box.isOpen) return { title: joined(title, whichOf(box)), time, lines: [] };
  if (box.kind === "node") return { title, time, lines: [name] };
  if (box.kind === "motif") return { title, time, lines: [name || counted(nodes, "node")] };
  const ops = (box.ops ?? []).map(([op, count]) => (count > 1 ? `${count} ${op}` : op));
  const sizes = [counted(nodes, "node"), parameters && `${amount(parameters)} parameters`];
  const lines = [name || whichOf(box), clipped(ops.join(", "), 38), joined(...sizes)];
  return { title, time, lines: lines.filter(Boolean) };
}

/** What tells a fold from its twins. */
function whichOf(box) {
  if (box.kind === "branch") return { true: "ran", false: "did not run" }[box.ran] ?? "";
  if (box.kind === "node" || box.kind === "stack") return "";
  const twins = box.parent.children.filter(({ op, kind }) => op === box.op && kind === box.kind);
  const place = twins.length > 1 && `${twins.indexOf(box) + 1} of ${twins.length}`;
  return joined(place, clipped(box.name, 30, true));
}

function joined(...texts) {
  return texts.filter(Boolean).join(" · ");
}

/** Gives `box` a size and, if it is open, places its children and wires within it. */
function layOut(box) {
  if (box.layout) return box.layout;
  const caption = box === root ? { title: "", time: "", lines: [] } : captionOf(box);
  const titleWidth = textWidth(caption.title, "op") + textWidth(`    ${caption.time}`, "small");
  const width = 26 + Math.max(titleWidth, ...caption.lines.map((line) => textWidth(line, "small")));
  const closed = { width: Math.max(width, 64), height: 28 + 15 * caption.lines.length };
  const inside = box.isOpen ? layOutInside(box, closed.width) : closed;
  return (box.layout = { caption, entries: new Map(), exits: new Map(), routes: [], ...inside });
}

function layOutInside(box, leastWidth) {
  const graph = new dagre.graphlib.Graph({ multigraph: true });
  // Wires swing wide to reach the ports of an open box.
  const ranksep = box.children.some((child) => child.isOpen) ? 36 : 22;
  graph.setGraph({ ranksep, nodesep: 22, edgesep: 12 });
  for (const child of box.children) {
    const { width, height } = layOut(child);
    graph.setNode(`${child.id}`, { width, height });
  }
  const routes = routesIn(box);
  routes.forEach((route, i) => {
    const ends = [`${route.from?.id ?? "above"}`, `${route.to?.id ?? "below"}`];
    for (const end of ends) if (!graph.hasNode(end)) graph.setNode(end, { width: 1, height: 1 });
    route.edge = route.label
      ? { width: textWidth(route.label, "small"), height: 12, labelpos: "r", labeloffset: 6 }
      : { labelpos: "c" };
    graph.setEdge(...ends, route.edge, `${i}`);
  });
  dagre.layout(graph);

  // The width that dagre gives leaves out the wires that have no label.
  const xs = routes.flatMap((route) => route.edge.points.map((point) => point.x));
  const first = xs.reduce((a, b) => Math.min(a, b), 0);
  const last = xs.reduce((a, b) => Math.max(a, b), graph.graph().width);
  const width = Math.max(last - first + 2 * PADDING, leastWidth);
  const left = (width - last - first) / 2;
  const top = (box === root ? 0 : HEADER) + PADDING;
  const height = top + graph.graph().height + PADDING;
  const moved = ({ x, y }) => ({ x: x + left, y: y + top });
  for (const child of box.children) {
    const { x, y } = moved(graph.node(`${child.id}`));
    child.corner = { x: x - child.layout.width / 2, y: y - child.layout.height / 2 };
  }
  for (const route of routes) {
    route.points = route.edge.points.slice(1, -1).map(moved);
    if (route.label) route.labelAt = moved(route.edge);
  }

  // A tensor crosses each border once, above its first reader or below its writer.
  const [entries, exits] = [new Map(), new Map()];
  const shortestFirst = routes.toSorted((a, b) => a.points.length - b.points.length);
  for (const { from, to, tensors, points } of shortestFirst) {
    for (const tensor of tensors) {
      if (!from && !entries.has(tensor)) entries.set(tensor, points[0].x);
      if (!to && !exits.has(tensor)) exits.set(tensor, points.at(-1).x);
    }
  }
  for (const route of routes) {
    const {
      from,
      to,
      tensors: [tensor],
      points,
    } = route;
    const start = from
      ? portOf(from, "exits", tensor, points[0])
      : { x: entries.get(tensor), y: 0 };
    const end = to
      ? portOf(to, "entries", tensor, points.at(-1))
      : { x: exits.get(tensor), y: height };
    const below = from ? start : { x: start.x, y: top - PADDING / 2 };
    // Dagre aims a short wire at the middle of a box, which would be a detour to a port.
    if (points.length === 1 && !route.label) points[0].x = end.x;
    route.points = [start, ...bentBetweenRows([below, ...points, end])];
  }
  return { width, height, entries, exits, routes };
}

/** Every other point lies between two rows. A wire turns near those, and not across a tall box. */
function bentBetweenRows(points) {
  return points.flatMap((point, i) => {
    if (i % 2 === 0) return [point];
    const [before, after] = [points[i - 1], points[i + 1]];
    return [
      ...(point.y - before.y > 2 * BEND ? [{ x: before.x, y: point.y - BEND }] : []),
      point,
      ...(after?.y - point.y > 2 * BEND ? [{ x: after.x, y: point.y + BEND }] : []),
    ];
  });
}

/** The wires to draw. Those between the same two closed boxes are drawn as one. */
function routesIn(box) {
  const routes = new Map();
  for (const [key, { from, to, tensor }] of box.wires) {
    const isApart = !from || !to || from.isOpen || to.isOpen;
    const name = isApart ? key : `${from.id} ${to.id}`;
    if (!routes.has(name)) routes.set(name, { from, to, tensors: [] });
    routes.get(name).tensors.push(tensor);
  }
  const labelled = new Set();
  for (const route of routes.values()) {
    const [tensor, ...others] = route.tensors;
    if (!route.from || !route.to || labelled.has(tensor)) continue;
    route.label = others.length ? counted(route.tensors.length, "tensor") : shapeText(tensor);
    labelled.add(tensor);
  }
  return [...routes.values()];
}

/** Where a wire meets a box: at its port if it is open, else leaning towards the wire. */
function portOf(box, side, tensor, towards) {
  const { width, height } = box.layout;
  const lean = (towards.x - box.corner.x - width / 2) / 2;
  const reach = width / 2 - 16;
  const x = box.layout[side].get(tensor) ?? width / 2 + Math.max(-reach, Math.min(lean, reach));
  return { x: box.corner.x + x, y: box.corner.y + (side === "exits" ? height : 0) };
}

function setOpen(box, isOpen) {
  if (!box.children.length || !!box.isOpen === isOpen) return;
  box.isOpen = isOpen;
  for (const outer of pathTo(box)) outer.layout = undefined;
}
