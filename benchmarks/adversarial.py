"""A Wasserstein GAN with a gradient penalty: two optimizers, and a second derivative."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from benchmarks import THREADS, engines
from benchmarks.workload import Workload, noise

_RATE, _BETAS, _PENALTY = 1e-4, (0.5, 0.9), 10


@dataclass
class WganGp(Workload):
    """A step of the critic and then one of the generator, which are perceptrons with ReLUs."""

    title: str
    batch: int
    generator: tuple[int, ...]
    critic: tuple[int, ...]

    engines = ("torch", "samediff")
    checked_runs = 3
    tolerance = 1e-3

    def prepare(self, path):
        """Each engine builds the networks itself."""

    def start(self, engine, path):
        layers = {
            side: [
                (noise(shape, seed=i) / np.float32(shape[0] ** 0.5), noise(shape[1], seed=i) / 10)
                for i, shape in enumerate(pairwise(getattr(self, side)))
            ]
            for side in ("critic", "generator")
        }
        feeds = {
            "z": noise((self.batch, self.generator[0]), seed=10),
            "real": noise((self.batch, self.critic[0]), seed=11),
            "mix": np.random.default_rng(12).random((self.batch, 1), np.float32),
        }
        return (_in_torch if engine == "torch" else _in_samediff)(layers, feeds)


def _in_samediff(layers, feeds):
    import samediff

    graph = samediff.SameDiff(threads=THREADS)
    z, real, mix = (graph.placeholder(name, ("batch", x.shape[1])) for name, x in feeds.items())
    weights = {
        side: [
            (graph.var(f"{side}/w{i}", w), graph.var(f"{side}/b{i}", b))
            for i, (w, b) in enumerate(pairs)
        ]
        for side, pairs in layers.items()
    }

    def apply(side, x):
        for i, (w, b) in enumerate(weights[side]):
            x = (graph.nn.relu(x) if i else x) @ w + b
        return x

    fake = apply("generator", z)
    between = mix * real + (1 - mix) * fake
    (slope,) = graph.grad(apply("critic", between).sum(), [between])
    penalty, score = ((graph.norm2(slope, 1) - 1) ** 2).mean(), apply("critic", fake).mean()
    losses = score - apply("critic", real).mean() + _PENALTY * penalty, -score
    trainers = [
        graph.trainer(samediff.TrainingConfig(loss, samediff.Adam(_RATE, *_BETAS)), f"{side}/*")
        for side, loss in zip(layers, losses)
    ]
    return lambda: [np.array([trainer.fit_batch(feeds) for trainer in trainers])]


def _in_torch(layers, feeds):
    torch = engines.pytorch()
    z, real, mix = map(torch.from_numpy, feeds.values())
    weights = {
        side: [torch.tensor(x, requires_grad=True) for pair in pairs for x in pair]
        for side, pairs in layers.items()
    }
    optimizers = {
        side: torch.optim.Adam(xs, _RATE, _BETAS, fused=True) for side, xs in weights.items()
    }

    def apply(side, x):
        for i, (w, b) in enumerate(zip(weights[side][::2], weights[side][1::2])):
            x = torch.addmm(b, x.relu() if i else x, w)
        return x

    def step(side, loss):
        optimizers[side].zero_grad()
        loss.backward(inputs=weights[side])
        optimizers[side].step()
        return loss.item()

    def run():
        with torch.no_grad():
            fake = apply("generator", z)
        between = (mix * real + (1 - mix) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(apply("critic", between).sum(), between, create_graph=True)
        penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
        gap = apply("critic", fake).mean() - apply("critic", real).mean()
        first = step("critic", gap + _PENALTY * penalty)
        return [
            np.array([first, step("generator", -apply("critic", apply("generator", z)).mean())])
        ]

    return run
