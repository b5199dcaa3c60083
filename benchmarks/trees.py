"""Tree ensembles that scikit-learn fits to its handwritten digits, on one row and on many."""

from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks import THREADS
from benchmarks.measuring import timed
from benchmarks.workload import Workload

_MANY = 10_000


@dataclass
class Trees(Workload):
    title: str
    is_boosted: bool
    engines = ("onnxruntime", "samediff")

    @property
    def rows(self):
        return [f"{self.title}, 1 row", f"{self.title}, {_MANY:,} rows"]

    def prepare(self, path):
        from skl2onnx import to_onnx
        from sklearn import datasets, ensemble

        x, labels = datasets.load_digits(return_X_y=True)
        if self.is_boosted:
            model = ensemble.GradientBoostingClassifier(n_estimators=30, max_depth=5)
        else:
            model = ensemble.RandomForestClassifier(n_estimators=100)
        model.set_params(random_state=0, max_features="sqrt").fit(x := x.astype("float32"), labels)
        opsets = {"": 17, "ai.onnx.ml": 3}
        exported = to_onnx(model, x, options={"zipmap": False}, target_opset=opsets)
        Path(path).write_bytes(exported.SerializeToString())
        np.save(f"{path}.npy", np.resize(x, (_MANY, x.shape[1])))

    def measure(self, engine, path):
        module, x = __import__(engine), np.load(f"{path}.npy")
        options = module.SessionOptions()
        options.intra_op_num_threads = THREADS
        run = module.InferenceSession(path, options).run
        # Each call gets another row, or the CPU would learn every branch of the walk.
        many, single = {"X": x}, cycle([{"X": row[None]} for row in x])
        scores = [run(None, feeds)[1] for feeds in (next(single), many)]
        return scores, [timed(lambda: run(None, next(single))), timed(lambda: run(None, many))]
