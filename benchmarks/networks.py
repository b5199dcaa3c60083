"""The networks, in PyTorch. They have no batch norm, which deployment folds into convolutions."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, *body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class EncoderLayer(nn.Module):
    """A layer of BERT."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=1e-12) for _ in range(2))

    def forward(self, x, mask=None):
        split = (*x.shape[:2], self.heads, -1)
        parts = (f(x).reshape(split).transpose(1, 2) for f in (self.query, self.key, self.value))
        attended = functional.scaled_dot_product_attention(*parts, attn_mask=mask)
        x = self.norms[0](x + self.mix(attended.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.narrow(functional.gelu(self.widen(x))))


def convolution(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    # With PyTorch's default the input fades out on its way, and an answer would test only biases.
    nn.init.kaiming_normal_(layer.weight)
    return layer


def dense(*widths):
    layers = [(nn.Linear(*pair), nn.ReLU(True)) for pair in pairwise(widths)]
    return [layer for pair in layers for layer in pair][:-1]


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def resnet(depths, block, growth):
    layers, width = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for inner, depth in zip((64, 128, 256, 512), depths):
        for stride in [1 if inner == 64 else 2] + [1] * (depth - 1):
            wider = growth * inner
            shortcut = None if wider == width else convolution(width, wider, 1, stride)
            layers += [Residual(*block(width, inner, stride), shortcut=shortcut), nn.ReLU(True)]
            width = wider
    return classifier(layers, width)


def resnet18():
    def basic(width, inner, stride):
        return convolution(width, inner, 3, stride), nn.ReLU(True), convolution(inner, inner, 3)

    return resnet((2, 2, 2, 2), basic, growth=1)


def resnet50():
    def bottleneck(width, inner, stride):
        yield from (convolution(width, inner, 1), nn.ReLU(True))
        yield from (convolution(inner, inner, 3, stride), nn.ReLU(True))
        yield convolution(inner, 4 * inner, 1)

    return resnet((3, 4, 6, 3), bottleneck, growth=4)


def mobilenet():
    """MobileNetV2, by table 2 of its paper."""
    stem = convolution(3, 32, 3, 2), nn.ReLU6(True), convolution(32, 32, 3, groups=32)
    layers, width = [*stem, nn.ReLU6(True), convolution(32, 16, 1)], 16
    widths, depths, strides = (24, 32, 64, 96, 160, 320), (2, 3, 4, 3, 3, 1), (2, 2, 2, 1, 2, 1)
    for wider, depth, first_stride in zip(widths, depths, strides):
        for stride in [first_stride] + [1] * (depth - 1):
            inner = 6 * width
            body = [
                *(convolution(width, inner, 1), nn.ReLU6(True)),
                *(convolution(inner, inner, 3, stride, groups=inner), nn.ReLU6(True)),
                convolution(inner, wider, 1),
            ]
            layers += [Residual(*body)] if wider == width else body
            width = wider
    return classifier([*layers, convolution(width, 1280, 1), nn.ReLU6(True)], 1280)


class ResponseNorm(nn.Module):
    """Exported as one LRN node, where PyTorch's own would be spelt out in a dozen."""

    class Exported(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return functional.local_response_norm(x, 5)

        @staticmethod
        def symbolic(graph, x):
            return graph.op("LRN", x, size_i=5)

    def forward(self, x):
        return self.Exported.apply(x)


def alexnet():
    """As it was first published: with LRN, and with convolutions in two groups."""
    layers = []
    for layer in (nn.Conv2d(3, 96, 11, 4, 2), convolution(96, 256, 5, groups=2)):
        layers += [layer, nn.ReLU(True), ResponseNorm(), nn.MaxPool2d(3, 2)]
    for width, wider, groups in ((256, 384, 1), (384, 384, 2), (384, 256, 2)):
        layers += [convolution(width, wider, 3, groups=groups), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2), nn.Flatten(), *dense(9216, 4096, 4096, 1000))


def lenet():
    layers = []
    for width, wider in ((1, 20), (20, 50)):
        layers += [nn.Conv2d(width, wider, 5), nn.ReLU(True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), *dense(800, 500, 10))


class UNet(nn.Module):
    """Two levels, on volumes."""

    def __init__(self):
        super().__init__()
        self.encode, self.deepest = self._block(1, 16), self._block(16, 32)
        self.decode = self._block(16 + 32, 16).append(nn.Conv3d(16, 2, 1))

    @staticmethod
    def _block(width, wider):
        first, second = (nn.Conv3d(inputs, wider, 3, padding=1) for inputs in (width, wider))
        return nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True))

    def forward(self, x):
        skipped = self.encode(x)
        x = functional.interpolate(self.deepest(functional.max_pool3d(skipped, 2)), scale_factor=2)
        return self.decode(torch.cat([skipped, x], dim=1))


class Tagger(nn.Module):
    """Two layers of LSTM, and a label for each step."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.labels = nn.LSTM(32, 128, num_layers=2), nn.Linear(128, 10)

    def forward(self, x):
        states, _ = self.recurrent(x)
        return self.labels(states)


def encoder():
    layers = nn.Sequential(*(EncoderLayer(384, 12) for _ in range(6)))
    for layer in layers:
        # The exporter merges weights that are equal, and then they would be trained as one.
        for weight in layer.norms.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    return layers


def mlp():
    return nn.Sequential(*dense(32, 64, 64, 4))


def build(name):
    makers = (resnet18, resnet50, mobilenet, alexnet, lenet, encoder, mlp)
    makers = {make.__name__: make for make in makers} | {"unet": UNet, "lstm": Tagger}
    torch.manual_seed(0)
    return makers[name]().eval()
