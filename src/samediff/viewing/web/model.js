// The diagram that Python wrote, with its boxes and tensors linked to one another.

const diagram = JSON.parse(document.getElementById("data").textContent);
const { boxes, tensors } = diagram;
const root = { id: "root", kind: "root", children: diagram.top, isOpen: true };

tensors.forEach((tensor, id) => Object.assign(tensor, { id, readers: [] }));
boxes.forEach((box, id) => (box.id = id));
for (const box of [root, ...boxes]) {
  box.reads = (box.reads ?? []).map((id) => tensors[id]);
  box.writes = (box.writes ?? []).map((id) => tensors[id]);
  box.children = (box.children ?? []).map((id) => boxes[id]);
  box.owner = boxes[box.owner];
  box.becomes = tensors[box.becomes];
  box.wires = new Map();
  box.total = { nodes: 0, parameters: 0, multiplyAdds: 0, seconds: 0 };
  box.counted = new Set();
  for (const child of box.children) child.parent = box;
  for (const tensor of box.reads) tensor.readers.push(box);
  for (const tensor of box.writes) tensor.writer = box;
}

/** The boxes from the root down to `box`, or to the one that stands for it if it is not drawn. */
function pathTo(box) {
  const path = [];
  for (let at = box.owner ?? box; at; at = at.parent) path.unshift(at);
  return path;
}

/** Whether `box` lies in a branch that the timed run did not take. */
function wasSkipped(box) {
  return pathTo(box).some((outer) => outer.ran === false);
}

function isOp(box) {
  return box.kind === "node" && box.op !== "literal";
}

// A loop or a conditional has a count of its own, which already includes its body.
for (const box of boxes) {
  let isWithinNode = false;
  for (const at of [...(box.owner ? [box] : []), ...pathTo(box).reverse()]) {
    if (at === box.owner) continue;
    isWithinNode ||= at !== box && at.kind === "node";
    at.total.nodes += isOp(box);
    // A shared weight counts once in each box that uses it.
    for (const id of (box.weights ?? []).filter((id) => !at.counted.has(id))) {
      at.counted.add(id);
      at.total.parameters += tensors[id].parameters;
    }
    at.total.seconds += box.seconds ?? 0;
    if (box.multiplyAdds && !isWithinNode) {
      const { total, isPartial } = box.multiplyAdds;
      at.total.multiplyAdds += typeof total === "number" && !isPartial ? total : NaN;
    }
  }
}

// Each box holds the wires among its children. One that crosses its border has no `from` or `to`.
function addWire(level, from, to, tensor) {
  level.wires.set(`${from?.id} ${to?.id} ${tensor.id}`, { from, to, tensor });
}

for (const reader of boxes.filter((box) => box.parent)) {
  for (const tensor of reader.reads.filter((tensor) => tensor.writer?.parent)) {
    const [up, down] = [pathTo(tensor.writer), pathTo(reader)];
    const fork = up.findIndex((box, depth) => box !== down[depth]);
    addWire(up[fork - 1], up[fork], down[fork], tensor);
    up.slice(fork + 1).forEach((box) => addWire(box.parent, box, undefined, tensor));
    down.slice(fork + 1).forEach((box) => addWire(box.parent, undefined, box, tensor));
  }
}

// The results of a body leave it as the results of the node that holds it.
for (const end of boxes.filter((box) => box.becomes)) {
  for (let at = end; at !== end.becomes.writer; at = at.parent) {
    addWire(at.parent, at, undefined, end.becomes);
  }
}

// How figures are written

const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

function amount(number) {
  const scale = Math.min(Math.floor(Math.log10(Math.max(number, 1)) / 3), 4);
  return `${compact.format(number / 1000 ** scale)} ${" kMGT"[scale]}`.trim();
}

function duration(seconds) {
  return seconds < 1e-3
    ? `${compact.format(seconds * 1e6)} µs`
    : `${compact.format(seconds * 1e3)} ms`;
}

function share(seconds) {
  return `${((100 * seconds) / diagram.seconds).toFixed(1)}%`;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

const sizeNames = new Set(tensors.flatMap((tensor) => tensor.sizes ?? []));
const byFirstWord = Map.groupBy(sizeNames, (size) => size.split("_")[0]);

/** "batch" for "batch_size", if no other size begins so. */
function shortSize(size) {
  const word = size.split("_")[0];
  const names = byFirstWord.get(word).filter((other) => /^\w+$/.test(other));
  if (word && names.length === 1 && names[0] === size) return word;
  return size.length > 16 ? "?" : size;
}

/** A shape for a wire, where a long formula has no room. The panel gives it in full. */
function shapeText(tensor) {
  if (!tensor.sizes) return clipped(tensor.type, 30);
  return clipped(tensor.sizes.map(shortSize).join("×"), 44);
}

function clipped(text, length, keepsEnd = false) {
  if (text.length <= length) return text;
  return keepsEnd ? `…${text.slice(1 - length)}` : `${text.slice(0, length - 1)}…`;
}

function heading(box) {
  return box.kind === "stack" ? `${box.op} × ${box.count}` : box.op;
}
