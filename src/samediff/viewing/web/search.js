// Which boxes a query finds.

/** As it can be typed: the page writes real signs for times and minus. */
function typed(text) {
  return text.toLowerCase().replaceAll("×", "x").replaceAll("−", "-");
}

function searchText(box) {
  const own = [...box.writes, ...box.reads.filter((tensor) => !tensor.writer)];
  const texts = own.flatMap(({ name, type, sizes, fed }) => [
    ...[name, type],
    ...[sizes, sizes?.map(shortSize), fed].map((each) => each?.join("×")),
  ]);
  return (box.searchText ??= typed([heading(box), box.name, ...texts].join("\n")));
}

/** Those that hold the whole query or, failing that, each of its words. "op:Conv" is exact. */
function matching(query) {
  const words = typed(query).split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const whole = words.join(" ");
  const ofOp = boxes.filter((box) => isOp(box) && typed(`op:${box.op}`) === whole);
  if (ofOp.length) return ofOp;
  const holding = (parts) =>
    boxes.filter((box) => parts.every((part) => searchText(box).includes(part)));
  const found = holding([whole]).length ? holding([whole]) : holding(words);
  const isExact = (box) => [box.name ?? "", heading(box)].some((text) => typed(text) === whole);
  return found.sort((a, b) => isExact(b) - isExact(a) || !!a.owner - !!b.owner);
}
