"""What a device has to provide for the runtime.

Each kernel must give a token's row the same bits whatever the other rows are, and however many there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

PAGE_SIZE = 16
"""The tokens whose keys and values, for all layers, lie in one page."""

Activation = Literal["silu", "gelu_tanh"]
Value: TypeAlias = Any
"""A row of activations for each token of a pass: a tensor, or a node of a recorded graph."""

Matrix: TypeAlias = Any
Vector: TypeAlias = Any
PageData: TypeAlias = Any


class PageShape(NamedTuple):
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    """That of the model's activations too."""


@dataclass(frozen=True, slots=True)
class FloatWeight:
    values: Tensor
    """[output, input]"""

    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Int8Weight:
    """LLM.int8: a weight is its value times its row's `absmax` over 127."""

    values: Tensor
    absmax: Tensor
    threshold: float
    """The size from which an input is an outlier. Zero for none."""

    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class FourBitWeight:
    """nf4 or fp4: a weight is its level of `code` times its block's `absmax`."""

    values: Tensor
    """[output, input / 2], with the earlier weight in the high bits of a byte."""

    absmax: Tensor
    block_size: int
    code: Tensor
    bias: Tensor | None = None


Weight = FloatWeight | Int8Weight | FourBitWeight


class Batch(NamedTuple):
    """The tokens of one pass. Each stores its keys at its position, and sees those up to there."""

    ids: Sequence[int]
    positions: Sequence[int]
    tables: Sequence[int]
    """For each token, where the block table of its sequence begins in `pages`."""

    pages: Sequence[PageData]
    copies: Sequence[tuple[PageData, PageData, int]]
    """(source page, target page, how many leading tokens). They are made in order, after keys are stored."""

    wanted: Sequence[int]
    """The tokens whose logits are needed."""


class Kernels(Protocol):
    page_bytes: int

    def pack(self, weight: Weight, *, consume: bool = False) -> Matrix:
        """The weight as `linear` and `embed` read it. With `consume`, the original may be destroyed."""

    def pack_vector(self, vector: Tensor) -> Vector: ...

    def compile(self, forward: Callable[[], Value], width: int) -> Callable[[Batch], Tensor]:
        """From a function that calls the kernels below to one that gives a batch's logits."""

    def new_page(self) -> PageData: ...

    def read_page(self, page: PageData) -> Tensor:
        """[keys or values, layer, head, token, feature]"""

    def write_page(self, page: PageData, block: Tensor) -> None:
        """Fill the first tokens of a page."""

    def embed(self, table: Matrix, scale: float, /) -> Value: ...

    def rms_norm(self, x: Value, weight: Vector, epsilon: float, /) -> Value:
        """Normalizes each stretch of a row that is as long as `weight`."""

    def linear(self, x: Value, matrices: Sequence[Matrix], /) -> Sequence[Value]: ...

    def angles(self, frequencies: Vector, scale: float, /) -> Value:
        """The cosines and sines of each token's position."""

    def rotate(self, x: Value, angles: Value, /) -> Value: ...

    def attend(
        self, query: Value, key: Value, value: Value, layer: int, window: int, scale: float, cap: float, /
    ) -> Value:
        """Stores the keys and values, and attends over the pages. A `cap` of zero is none."""

    def activate(self, gate: Value, up: Value, activation: Activation, /) -> Value: ...

    def add(self, left: Value, right: Value, /) -> Value: ...

    def soft_cap(self, x: Value, cap: float, /) -> Value: ...

    def take_wanted(self, x: Value, /) -> Value:
        """The rows of the batch's `wanted` tokens."""
