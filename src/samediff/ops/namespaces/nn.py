"""Activations, normalisation, attention and other layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.errors import ArgumentError
from samediff.graph.contract.calling import Operand
from samediff.graph.seeds import seed_or_drawn
from samediff.graph.variable import SDVariable
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.nn import activation_gradients, activations, attention, dense, normalization
from samediff.ops.nn.dropout import Dropout
from samediff.ops.primitives import transcendental
from samediff.ops.tensors.pad_modes import Pad, PadMode


class NeuralNetwork(Namespace[T]):
    """Activations, normalisation, attention and other layers."""

    # Activations

    def relu(self, x: Operand, cutoff: float = 0.0, *, name: str | None = None) -> T:
        """x where it is above `cutoff`, and 0 elsewhere."""
        op = activations.ThresholdedRelu(cutoff) if cutoff else activations.Relu()
        return self._apply(op, x, name=name)

    def relu6(self, x: Operand, *, name: str | None = None) -> T:
        """x clipped to [0, 6]."""
        return self._apply(activations.Relu6(), x, name=name)

    def crelu(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """relu(x) and relu(-x), joined along `axis`."""
        return self._apply(activations.CRelu(axis), x, name=name)

    def leaky_relu(self, x: Operand, alpha: float = 0.01, *, name: str | None = None) -> T:
        """x where it is positive, and alpha * x elsewhere."""
        return self._apply(activations.LeakyRelu(alpha), x, name=name)

    def prelu(
        self,
        x: Operand,
        alpha: Operand,
        shared_axes: Sequence[int] = (),
        *,
        name: str | None = None,
    ) -> T:
        """`leaky_relu` with a tensor of slopes, which broadcasts against x.

        With `shared_axes` it has one slope for each position on the other axes after the batch:
        for [N, C, H, W], `shared_axes=(2, 3)` takes [C].
        """
        return self._apply(activations.PRelu(tuple(shared_axes)), x, alpha, name=name)

    def elu(self, x: Operand, alpha: float = 1.0, *, name: str | None = None) -> T:
        """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
        return self._apply(activations.Elu(alpha), x, name=name)

    def selu(self, x: Operand, *, name: str | None = None) -> T:
        """1.0507 * elu(x, 1.6733), which keeps a mean of 0 and a variance of 1."""
        return self._apply(activations.Selu(), x, name=name)

    def gelu(self, x: Operand, *, name: str | None = None) -> T:
        """x times the normal distribution function of x."""
        return self._apply(activations.Gelu(), x, name=name)

    def precise_gelu(self, x: Operand, *, name: str | None = None) -> T:
        """The tanh approximation of `gelu`, under ND4J's name for it."""
        return self._apply(activations.Gelu(approximate=True), x, name=name)

    def sigmoid(self, x: Operand, *, name: str | None = None) -> T:
        """1 / (1 + exp(-x))."""
        return self._apply(activations.Sigmoid(), x, name=name)

    def log_sigmoid(self, x: Operand, *, name: str | None = None) -> T:
        """The logarithm of the sigmoid, accurate where that underflows."""
        return self._apply(activations.LogSigmoid(), x, name=name)

    def hard_sigmoid(self, x: Operand, *, name: str | None = None) -> T:
        """0.2 * x + 0.5, clipped to [0, 1]."""
        return self._apply(activations.HardSigmoid(), x, name=name)

    def tanh(self, x: Operand, *, name: str | None = None) -> T:
        """The hyperbolic tangent."""
        return self._apply(transcendental.Tanh(), x, name=name)

    def hard_tanh(self, x: Operand, *, name: str | None = None) -> T:
        """x clipped to [-1, 1]."""
        return self._apply(activations.HardTanh(), x, name=name)

    def softplus(self, x: Operand, *, name: str | None = None) -> T:
        """log(1 + exp(x)), without overflow."""
        return self._apply(activations.Softplus(), x, name=name)

    def softsign(self, x: Operand, *, name: str | None = None) -> T:
        """x / (1 + abs(x))."""
        return self._apply(activations.Softsign(), x, name=name)

    def swish(self, x: Operand, *, name: str | None = None) -> T:
        """x * sigmoid(x), also called SiLU."""
        return self._apply(activations.Swish(), x, name=name)

    def softmax(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """exp(x), scaled to sum to 1 along `axis`."""
        return self._apply(activations.Softmax(axis), x, name=name)

    def log_softmax(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """The logarithm of the softmax along `axis`, accurate where that underflows."""
        return self._apply(activations.LogSoftmax(axis), x, name=name)

    # Their derivatives

    def hard_tanh_derivative(self, x: Operand, *, name: str | None = None) -> T:
        """1 between -1 and 1, and 0 elsewhere."""
        return self._apply(activation_gradients.HardTanhDerivative(), x, name=name)

    def leaky_relu_derivative(
        self, x: Operand, alpha: float = 0.01, *, name: str | None = None
    ) -> T:
        """1 where x is positive, and `alpha` elsewhere."""
        return self._apply(activation_gradients.LeakyReluDerivative(alpha), x, name=name)

    def softsign_derivative(self, x: Operand, *, name: str | None = None) -> T:
        """1 / (1 + abs(x)) ** 2."""
        return self._apply(activation_gradients.SoftsignDerivative(), x, name=name)

    def sigmoid_derivative(self, x: Operand, grad: Operand, *, name: str | None = None) -> T:
        """The gradient of x, given the gradient `grad` of sigmoid(x)."""
        return self._apply(activation_gradients.SigmoidDerivative(), x, grad, name=name)

    def softmax_derivative(
        self, x: Operand, grad: Operand, axis: int = -1, *, name: str | None = None
    ) -> T:
        """The gradient of x, given the gradient `grad` of softmax(x, axis)."""
        return self._apply(activation_gradients.SoftmaxDerivative(axis), x, grad, name=name)

    # Layers

    def linear(
        self, x: Operand, weights: Operand, bias: Operand = None, *, name: str | None = None
    ) -> T:
        """x @ weights + bias, for weights [in, out]."""
        return self._apply(dense.Linear(), x, weights, bias, name=name)

    def relu_layer(
        self, x: Operand, weights: Operand, bias: Operand = None, *, name: str | None = None
    ) -> T:
        """relu(x @ weights + bias)."""
        return self._apply(dense.ReluLayer(), x, weights, bias, name=name)

    def bias_add(
        self, x: Operand, bias: Operand, nchw: bool = False, *, name: str | None = None
    ) -> T:
        """Add one value to each channel. Channels are the last axis or, if `nchw`, axis 1."""
        return self._apply(dense.BiasAdd(nchw), x, bias, name=name)

    def dropout(
        self,
        x: Operand,
        rate: float | SDVariable,
        *,
        training: Operand = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> T:
        """Zero each element with probability `rate`, and divide the others by 1 - rate.

        That happens only in a training step, or where the boolean `training` is true.
        """
        if not isinstance(rate, SDVariable) and not 0 <= rate < 1:
            raise ArgumentError(f"the rate must be at least 0 and below 1, not {rate}.", "dropout")
        share = rate if isinstance(rate, SDVariable) else np.float64(rate)
        return self._apply_all(Dropout(seed_or_drawn(seed)), x, share, training, name=name)[0]

    def pad(
        self,
        x: Operand,
        padding: Operand | Sequence[Sequence[int | SDVariable]],
        mode: PadMode = "constant",
        constant: Operand = None,
        *,
        name: str | None = None,
    ) -> T:
        """As `numpy.pad`, with a (before, after) pair for each axis. Negative amounts crop."""
        pairs: Any = padding
        before: Operand
        after: Operand
        if isinstance(pairs, SDVariable):
            before, after = (end.squeeze(1) for end in (pairs[:, :1], pairs[:, 1:]))
        elif np.iterable(pairs) and all(hasattr(p, "__len__") and len(p) == 2 for p in pairs):
            before, after = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        else:
            raise ArgumentError(f"it needs a (before, after) pair per axis, not {pairs}.", "pad")
        return self._apply(Pad(mode), x, before, after, constant, name=name)

    # Normalisation

    def batch_norm(
        self,
        x: Operand,
        mean: Operand,
        variance: Operand,
        gamma: Operand = None,
        beta: Operand = None,
        epsilon: float = 1e-5,
        axis: int | Sequence[int] = 1,
        *,
        momentum: float | None = None,
        name: str | None = None,
    ) -> T:
        """gamma * (x - mean) / sqrt(variance + epsilon) + beta, for channels along `axis`.

        With a `momentum`, a training step uses the batch's own statistics instead, and moves the
        stored `mean` and `variance` to momentum * old + (1 - momentum) * the batch's.
        """
        shared: dict[str, Any] = {"axes": axis, "epsilon": epsilon}
        if momentum is None:
            op: normalization.Normalization = normalization.BatchNorm(**shared)
        else:
            op = normalization.TrackingBatchNorm(**shared, momentum=momentum)
        return self._apply_all(op, x, mean, variance, gamma, beta, name=name)[0]

    def layer_norm(
        self,
        x: Operand,
        gain: Operand = None,
        bias: Operand = None,
        axis: int | Sequence[int] = -1,
        *,
        channels_first: bool = False,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> T:
        """gain * (x - mean) / sqrt(variance + epsilon) + bias, with statistics over `axis`.

        The gain and bias broadcast against x or, if `channels_first`, lie along axis 1.
        """
        op = normalization.LayerNorm(channels_first=channels_first, epsilon=epsilon)
        return self._apply(op.replace(axes=axis), x, gain, bias, name=name)

    def rms_norm(
        self,
        x: Operand,
        gain: Operand = None,
        axis: int | Sequence[int] = -1,
        *,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> T:
        """gain * x / sqrt(mean(x * x) + epsilon), with the mean over `axis`."""
        op = normalization.RmsNorm(epsilon=epsilon).replace(axes=axis)
        return self._apply(op, x, gain, name=name)

    def group_norm(
        self,
        x: Operand,
        groups: int,
        gain: Operand = None,
        bias: Operand = None,
        *,
        channels_last: bool = False,
        epsilon: float = 1e-5,
        name: str | None = None,
    ) -> T:
        """Standardise each example over each of `groups` runs of channels, then rescale each."""
        op = normalization.GroupNorm(groups=groups, channels_last=channels_last, epsilon=epsilon)
        return self._apply(op, x, gain, bias, name=name)

    # Attention

    def attention(
        self,
        queries: Operand,
        keys: Operand,
        values: Operand,
        mask: Operand = None,
        *,
        scale: float | None = None,
        causal: bool = False,
        name: str | None = None,
    ) -> T:
        """softmax(scale * queries @ keys.T + mask) @ values, each being [..., length, features].

        The scale is 1 / sqrt(features) unless given. A boolean mask is true where a query may
        look. `causal` hides from query i the keys after i.
        """
        op = attention.Attention(scale, causal)
        return self._apply(op, queries, keys, values, mask, name=name)

    def dot_product_attention(
        self,
        queries: Operand,
        keys: Operand,
        values: Operand,
        mask: Operand = None,
        scaled: bool = True,
        *,
        name: str | None = None,
    ) -> T:
        """`attention` on [N, features, length] or [N, heads, features, length].

        The mask is [N, keys], and zero for the keys to leave out.
        """
        op = attention.DotProductAttention(scaled)
        return self._apply(op, queries, keys, values, mask, name=name)

    def multi_head_dot_product_attention(
        self,
        queries: Operand,
        keys: Operand,
        values: Operand,
        wq: Operand,
        wk: Operand,
        wv: Operand,
        wo: Operand,
        mask: Operand = None,
        scaled: bool = True,
        *,
        name: str | None = None,
    ) -> T:
        """`dot_product_attention` on projections of [N, features, T], giving [N, out, queries].

        `wq`, `wk` and `wv` are [heads, projected, features], and `wo` is [heads * projected, out].
        """
        op = attention.MultiHeadAttention(scaled)
        return self._apply(op, queries, keys, values, wq, wk, wv, wo, mask, name=name)
