"""The forward pass of the Llama-like families, written once for any set of kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from constrain.runtime.kernels.interface import Activation, Kernels, Matrix, Value, Vector


class Norm(NamedTuple):
    weight: Vector
    epsilon: float


@dataclass(frozen=True)
class Adapted:
    """A matrix with LoRA adapters. Each is a pair of thin matrices, whose product is added to its own."""

    base: Matrix
    adapters: list[tuple[Matrix, Matrix]]


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor
    scale: float


@dataclass(frozen=True)
class Attention:
    query_key_value: list[Matrix]
    output: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    rotary: Rotary
    window: int
    scale: float
    soft_cap: float


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm
    gate_and_up: list[Matrix]
    activation: Activation
    down: Matrix
    mlp_output_norm: Norm | None


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    embedding: Matrix
    embedding_scale: float
    layers: list[Layer]
    final_norm: Norm
    head: Matrix
    soft_cap: float
    vocabulary_size: int

    def forward(self) -> Value:
        """The logits of the wanted tokens of whichever batch the kernels are running."""
        kernels = self.kernels
        rotaries = dict.fromkeys(layer.attention.rotary for layer in self.layers)
        angles = {
            each: kernels.angles(kernels.pack_vector(each.frequencies), each.scale) for each in rotaries
        }
        x = kernels.embed(self.embedding, self.embedding_scale)
        for index, layer in enumerate(self.layers):
            attention = layer.attention
            mixed = self._attend(
                self._norm(x, layer.attention_norm), attention, angles[attention.rotary], index
            )
            if index == len(self.layers) - 1:
                # The other tokens have stored their last keys, and nothing else of theirs is needed.
                x, mixed = kernels.take_wanted(x), kernels.take_wanted(mixed)
            [mixed] = self._linear(mixed, [attention.output])
            x = kernels.add(x, self._norm(mixed, layer.attention_output_norm))

            gate, up = self._linear(self._norm(x, layer.mlp_norm), layer.gate_and_up)
            [down] = self._linear(kernels.activate(gate, up, layer.activation), [layer.down])
            x = kernels.add(x, self._norm(down, layer.mlp_output_norm))
        [logits] = self._linear(self._norm(x, self.final_norm), [self.head])
        return kernels.soft_cap(logits, self.soft_cap) if self.soft_cap else logits

    def _attend(self, x: Value, attention: Attention, angles: Value, index: int) -> Value:
        query, key, value = self._linear(x, attention.query_key_value)
        query = self.kernels.rotate(self._norm(query, attention.query_norm), angles)
        key = self.kernels.rotate(self._norm(key, attention.key_norm), angles)
        return self.kernels.attend(
            query, key, value, index, attention.window, attention.scale, attention.soft_cap
        )

    def _linear(self, x: Value, matrices: Sequence[Matrix | Adapted]) -> list[Value]:
        kernels = self.kernels
        outputs = [
            *kernels.linear(x, [each.base if isinstance(each, Adapted) else each for each in matrices])
        ]
        for index, matrix in enumerate(matrices):
            for down, up in matrix.adapters if isinstance(matrix, Adapted) else ():
                [narrow] = kernels.linear(x, [down])
                [change] = kernels.linear(narrow, [up])
                outputs[index] = kernels.add(outputs[index], change)
        return outputs

    def _norm(self, x: Value, norm: Norm | None) -> Value:
        return x if norm is None else self.kernels.rms_norm(x, *norm)
