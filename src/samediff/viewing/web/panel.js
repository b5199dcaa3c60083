// The side panel: the whole model, one box, or the matches of a search.

const panel = document.getElementById("panel");
const MOST_ROWS = 100;

function element(tag, text, className) {
  return Object.assign(document.createElement(tag), {
    textContent: text,
    className: className ?? "",
  });
}

/** Two texts side by side or, if `isStacked`, one above the other. With `action`, a button. */
function row(left, right, action, isStacked = false) {
  const line = element(action ? "button" : "div", "", isStacked ? "row stacked" : "row");
  line.append(element("span", left), element("span", right));
  if (action) line.addEventListener("click", () => visit(action));
  return line;
}

function section(title, items, toRow) {
  return items.length ? [element("h2", title), ...rowsOf(items, toRow)] : [];
}

/** The first rows, and a button that becomes the next ones. */
function rowsOf(items, toRow) {
  const rows = items.slice(0, MOST_ROWS).map((item) => toRow(item));
  const rest = items.slice(MOST_ROWS);
  if (!rest.length) return rows;
  const more = row(`Show more of the other ${rest.length}`, "", () =>
    more.replaceWith(...rowsOf(rest, toRow)),
  );
  return [...rows, more];
}

function figureRows(figures) {
  return Object.entries(figures).flatMap(([name, text]) => (text ? [row(name, text)] : []));
}

function boxRow(box) {
  return row(box.name || heading(box), heading(box), () => reveal(box), true);
}

function tensorRow(tensor, target, wasTimed = true) {
  const value = tensor.value && `= ${tensor.value}`;
  const timedAs = tensor.fedValue ?? (tensor.fed && `[${tensor.fed.join(", ")}]`);
  const timed = wasTimed && timedAs && `${tensor.fedValue ? "fed" : "timed as"} ${timedAs}`;
  const facts = [tensor.role, tensor.type, value, timed];
  return row(tensor.name, facts.filter(Boolean).join(" "), target && (() => reveal(target)), true);
}

function countText({ total, isPartial }) {
  if (isPartial && !total) return "depend on sizes";
  return (
    (isPartial ? "at least " : "") +
    (typeof total === "number" ? amount(total) : total.replaceAll("*", " × "))
  );
}

function timeRow(name, seconds, action) {
  const line = row(name, `${duration(seconds)} · ${share(seconds)}`, action);
  line.classList.add("measured");
  line.style.setProperty("--share", share(seconds));
  return line;
}

function slowestRows(within) {
  const timed = boxes.filter((box) => box.seconds && pathTo(box).includes(within));
  const slowest = timed.sort((a, b) => b.seconds - a.seconds).slice(0, 6);
  return section("Slowest nodes", slowest, (box) =>
    timeRow(clipped(box.name, 28, true), box.seconds, () => reveal(box)),
  );
}

function opRows() {
  const groups = [...Map.groupBy(boxes.filter(isOp), (box) => box.op)];
  const seconds = (nodes) => nodes.reduce((sum, box) => sum + (box.seconds ?? 0), 0);
  groups.sort(([, a], [, b]) => seconds(b) - seconds(a) || b.length - a.length);
  return section("Ops", groups, ([op, nodes]) => {
    const [name, action] = [`${op} × ${nodes.length}`, () => search(`op:${op}`)];
    return seconds(nodes) ? timeRow(name, seconds(nodes), action) : row(name, "", action);
  });
}

function overview() {
  const ends = (op) => root.children.filter((box) => box.kind === "end" && box.op === op);
  return [
    element("h1", diagram.title),
    element("p", diagram.remark),
    ...figureRows({
      Nodes: root.total.nodes.toLocaleString("en"),
      Parameters: amount(root.total.parameters),
      "Other stored numbers": diagram.constants && amount(diagram.constants),
      "Multiply-adds": countText(diagram.multiplyAdds),
      "One run": diagram.seconds && duration(diagram.seconds),
    }),
    ...section("Inputs", ends("input"), (box) => tensorRow(box.writes[0], box)),
    ...section("Outputs", ends("output"), (box) => tensorRow(box.reads[0], box)),
    ...slowestRows(root),
    ...opRows(),
    ...section("Metadata", diagram.metadata, ([key, text]) => row(key, text, undefined, true)),
  ];
}

/** Says how far a node's time is a measurement. */
function timeRemark(box) {
  if (wasSkipped(box)) return "It did not run on these inputs.";
  const [taken, other] = box.children.filter((branch) => branch.ran);
  if (other) return "Both its branches ran on these inputs, on different steps of a loop.";
  if (taken) return `Its “${taken.op}” branch ran on these inputs.`;
  if (!diagram.seconds || box.kind !== "node") return "";
  if (
    pathTo(box)
      .slice(0, -1)
      .some((outer) => outer.kind === "node")
  ) {
    return "Its time is counted with the loop, conditional or function that holds it.";
  }
  if (!box.kernels)
    return "It has no kernel: it is a view, is worked out before the run, or is not needed.";
  if (!box.fusedWith.length) return `Measured by itself (${box.kernels.join(", ")}).`;
  return (
    "It shares a kernel, whose time cannot be measured in parts. A product is given all of " +
    "its kernel's time; other nodes split theirs evenly."
  );
}

function details(box) {
  const { nodes, parameters, multiplyAdds, seconds } = box.total;
  const results = box.becomes ? [box.becomes] : box.writes;
  const readers = [...new Set(results.flatMap((tensor) => tensor.readers))];
  const wasTimed = !wasSkipped(box);
  const match = view.matches.indexOf(box) + 1;
  const back = view.matches.length ? `← ${view.matches.length} found` : "← Whole model";
  return [
    row(back, match ? `match ${match}` : "", () => select(undefined)),
    element("h1", heading(box)),
    element("p", box.name ?? ""),
    ...(box.owner
      ? [element("p", "It only prepares sizes or constants, so it is not drawn.")]
      : []),
    ...figureRows({
      Nodes: box.children.length && nodes.toLocaleString("en"),
      Parameters: parameters && parameters.toLocaleString("en"),
      "Multiply-adds": box.multiplyAdds
        ? countText(box.multiplyAdds)
        : multiplyAdds && amount(multiplyAdds),
    }),
    ...(seconds ? [timeRow("Time", seconds)] : []),
    element("p", timeRemark(box)),
    ...section("Properties", Object.entries(box.properties ?? {}), ([key, text]) => row(key, text)),
    ...section("Inputs", box.reads, (tensor) => tensorRow(tensor, tensor.writer, wasTimed)),
    ...section("Outputs", results, (tensor) => tensorRow(tensor, undefined, wasTimed)),
    ...section("Read by", readers, boxRow),
    ...section("Fused with", box.fusedWith ?? [], (id) => boxRow(boxes[id])),
    ...(box.ops ? slowestRows(box) : []),
    ...section("Ops drawn", box.ops ?? [], ([op, count]) => row(op, `${count}`)),
  ];
}

function results(matches) {
  if (!matches.length) return [element("p", "Nothing matches.")];
  return section(`${matches.length} found`, matches, boxRow);
}

function show(parts) {
  panel.replaceChildren(...parts);
  panel.scrollTop = 0;
}
