"""Feeds a reader changed files. Anything but a graph or a deliberate error is a finding.

    cd tests && python -m fuzzing.fuzz READER WORK_FOLDER [--seconds 600] [--seeds FOLDER]

The first file of each finding is kept in the work folder. After a crash, its cause is there too.
"""

import argparse
import faulthandler
import itertools
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

from fuzzing.seeds import write_seeds
from fuzzing.targets import TARGETS

import samediff

LARGEST_SEED = 100_000
SECONDS_PER_FILE = 5
MOST_MEMORY = 2**32


class Hang(BaseException):
    """No Exception, which a reader might take for damage."""


def target_for(reader, folder):
    """With the small files in `folder` as its seeds."""
    kind = TARGETS[reader]
    paths = sorted(p for p in folder.rglob(kind.pattern) if p.stat().st_size < LARGEST_SEED)
    return kind(paths)


def outcome(target, path, number):
    """What became of the file of this number and, if that is a finding, its traceback."""
    with warnings.catch_warnings(action="ignore"):
        target.write(path, Random(number))
        try:
            target.load(path)
        except (Exception, Hang) as error:
            if isinstance(error, samediff.SameDiffError):
                if not isinstance(error, MemoryError) and not is_unforeseen(error):
                    return "refused", ""
                error = error.__cause__ or error
            frames = traceback.extract_tb(error.__traceback__)
            frame = [f for f in frames if "samediff" in Path(f.filename).parts][-1]
            place = f"{type(error).__name__} in {Path(frame.filename).stem}.{frame.name}"
            return place, "".join(traceback.format_exception(error))
    return "loaded", ""


def is_unforeseen(error):
    return "could not be translated" in str(error)


def give_up(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of processor time")
    parser.add_argument("--seeds", type=Path, help="a folder with sound files, at any depth")
    parser.add_argument("--first", type=int, default=0, help="the number of the first file")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    seeds = options.seeds or write_seeds(Path(tempfile.mkdtemp(dir=options.folder)))
    target, counts = target_for(options.reader, seeds), Counter()
    path = options.folder / f"current.{options.reader}"
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    signal.signal(signal.SIGPROF, give_up)
    end = time.process_time() + options.seconds
    for number in itertools.count(options.first):
        if time.process_time() > end:
            break
        signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_FILE)
        found, details = outcome(target, path, number)
        signal.setitimer(signal.ITIMER_PROF, 0)
        counts[found] += 1
        if details and counts[found] == 1:
            kept = path.rename(options.folder / f"{number}.{options.reader}")
            Path(f"{kept}.txt").write_text(details)
            print(f"{kept}: {found}: {details.splitlines()[-1]:.120}", flush=True)
    print(f"{options.reader}: {counts.total()} files, {dict(counts.most_common())}")
    raise SystemExit(bool(counts.keys() - {"loaded", "refused"}))


if __name__ == "__main__":
    main()
