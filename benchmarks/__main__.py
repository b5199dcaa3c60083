"""Times samediff beside its peers, and prints the tables of docs/performance.md."""

import argparse
import platform
import re
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

from benchmarks import THREADS
from benchmarks.measuring import linux_fact
from benchmarks.racing import ENGINES, ROOT, prepared
from benchmarks.tables import tables

PAGE = ROOT / "docs/performance.md"


def parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Tables: {', '.join(tables([]))}."
    )
    add = parser.add_argument
    add("names", nargs="*", help="such as train, mlp or train/mlp; by default all")
    add("--rounds", type=int, default=3, help="turns for each engine")
    add(
        "--without",
        action="append",
        default=[],
        choices=[engine for engine in ENGINES if engine != "samediff"],
        help="a peer to leave out; torch.compile needs a C++ compiler",
    )
    add(
        "--smollm",
        action="append",
        default=[],
        type=Path,
        metavar="FOLDER",
        help="an export of SmolLM2-135M-Instruct, for generate, lora and quantize; repeatable",
    )
    add("--prepare", action="store_true", help="only fetch and write the models")
    add("--write", action="store_true", help="replace those tables in docs/performance.md")
    return parser


def chosen(everything, words):
    """For each table that the words name, the names of its chosen workloads."""
    known = [(group, name) for group, table in everything.items() for name in table.workloads]
    groups = {}
    for word in words or {group: None for group, _ in known}:
        matches = [(group, name) for group, name in known if f"/{word}/" in f"/{group}/{name}/"]
        if not matches and word in everything:
            parser().error(f"{word} needs a model. Pass --smollm FOLDER.")
        if not matches:
            parser().error(f"nothing is called {word!r}. Try {', '.join(map('/'.join, known))}.")
        for group, name in matches:
            groups.setdefault(group, {})[name] = None
    return {group: list(names) for group, names in groups.items()}


def write(group, lines):
    """Replace the table that follows the comment with the group's name."""
    mark, table = f"<!-- {group} -->\n", "".join(f"{line}\n" for line in lines)
    text, count = re.subn(rf"{mark}(\n(\|.*\n)+)?", lambda _: f"{mark}\n{table}", PAGE.read_text())
    assert count == 1, f"{PAGE} needs one line {mark.strip()}"
    PAGE.write_text(text)


def main():
    options = parser().parse_args()
    if options.rounds < 1:
        parser().error(f"--rounds cannot be {options.rounds}. Use 1 or more.")
    everything, failed = tables(options.smollm), []
    groups = chosen(everything, options.names)
    if options.prepare:
        for group, names in groups.items():
            for name in names:
                print(prepared(f"{group}/{name}", everything[group].workloads[name]), flush=True)
        return

    cpu = linux_fact("cpuinfo", r"model name\s*: (.*)") or platform.machine()
    peers = [name for name in ("onnxruntime", "openvino", "torch") if name not in options.without]
    print(f"{cpu}, {THREADS} threads; {', '.join(f'{name} {version(name)}' for name in peers)}.")
    print("Times are in milliseconds. Speed is the best peer's time over samediff's.")
    for group, names in groups.items():
        print(f"\n<!-- {group} -->\n")
        lines = []
        try:
            for line in everything[group].lines(group, names, options):
                print(line, flush=True)
                lines.append(line)
        except Exception:  # the other tables are still worth having
            traceback.print_exc()
            failed.append(group)
        else:
            if options.write:
                write(group, lines)
    if failed:
        sys.exit(f"These tables failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
