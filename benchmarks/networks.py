"""The networks, in PyTorch. They have no batch norm, which deployment folds into convolutions."""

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


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def resnet():
    """The shape of ResNet-18."""
    layers, width = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = wider // width
        body = convolution(width, wider, 3, stride), nn.ReLU(True), convolution(wider, wider, 3)
        shortcut = convolution(width, wider, 1, stride) if stride > 1 else None
        layers += [Residual(*body, shortcut=shortcut), nn.ReLU(True)]
        width = wider
    return classifier(layers, width)


def mobilenet():
    """Inverted residual blocks, as in MobileNetV2."""
    layers, width = [convolution(3, 16, 3, 2), nn.ReLU6(True)], 16
    for wider, blocks in ((24, 2), (32, 3), (64, 5), (160, 3)):
        for stride in [2] + [1] * (blocks - 1):
            inner = 6 * width
            body = [
                *(convolution(width, inner, 1), nn.ReLU6(True)),
                *(convolution(inner, inner, 3, stride, groups=inner), nn.ReLU6(True)),
                convolution(inner, wider, 1),
            ]
            layers += body if stride > 1 else [Residual(*body)]
            width = wider
    return classifier([*layers, convolution(width, 1280, 1), nn.ReLU6(True)], 1280)


def encoder():
    layers = nn.Sequential(*(EncoderLayer(384, 6) for _ in range(4)))
    for layer in layers:
        # The exporter merges weights that are equal, and then they would be trained as one.
        for weight in layer.norms.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    return layers


def mlp():
    hidden = nn.Linear(784, 256), nn.ReLU(True), nn.Linear(256, 128), nn.ReLU(True)
    return nn.Sequential(*hidden, nn.Linear(128, 10))


def build(name):
    torch.manual_seed(0)
    return {f.__name__: f for f in (resnet, mobilenet, encoder, mlp)}[name]().eval()
