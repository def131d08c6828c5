from collections.abc import Sequence

def instruction_sets() -> list[str]:
    """Those that this processor has, the fastest first. All give the same bits."""

def total_weight(logits: object, top: float, /) -> float:
    """The sum of e to the (logit - top) over a contiguous float32 array whose largest value is `top`."""

class Processor:
    """Tensors are DLPack capsules. Weights, keys and values may have 16 bits; the rest are float32."""

    def __init__(self, instructions: str, parallel_for: int) -> None: ...
    def linear(self, x: object, weight: object, out: object, threads: int, /) -> None: ...
    def row_means(self, x: object, out: object, threads: int, /) -> None: ...
    def attend(
        self,
        query: object,
        key: object,
        value: object,
        mask: object | None,
        causal: bool,
        scale: float,
        cap: float,
        out: object,
        threads: int,
    ) -> None: ...

def release_free_memory() -> None:
    """Hands back to the system what the C library has kept of freed tensors."""

def discard(bytes: object, /) -> None:
    """Lets the system take back the memory of an array that will not be read again."""

class Matrix:
    """A packed linear layer; see `packing.py`."""

    def __init__(
        self,
        format: str,
        outputs: int,
        inputs: int,
        data: object,
        bias: object = None,
        scales: object = None,
        code: object = None,
        block: int = 0,
        threshold: float = 0.0,
    ) -> None: ...

class Page:
    def __init__(self, bytes: object) -> None: ...

class Graph:
    """Records the operations of `interface.Kernels`. A value is the number of an operation's result."""

    def __init__(
        self, instructions: str, parallel_for: int, element: str, layers: int, heads: int, head_size: int, /
    ) -> None: ...
    def embed(self, table: Matrix, scale: float, /) -> int: ...
    def rms_norm(self, x: int, weight: object, epsilon: float, /) -> int: ...
    def linear(self, x: int, matrices: Sequence[Matrix], /) -> list[int]: ...
    def angles(self, frequencies: object, scale: float, /) -> int: ...
    def rotate(self, x: int, angles: int, /) -> int: ...
    def attend(
        self, query: int, key: int, value: int, layer: int, window: int, scale: float, cap: float, /
    ) -> int: ...
    def activate(self, gate: int, up: int, activation: str, /) -> int: ...
    def add(self, left: int, right: int, /) -> int: ...
    def soft_cap(self, x: int, cap: float, /) -> int: ...
    def take_wanted(self, x: int, /) -> int: ...
    def run(
        self,
        ids: object,
        positions: object,
        tables: object,
        pages: Sequence[Page],
        copies: Sequence[tuple[Page, Page, int]],
        wanted: object,
        out: object,
        threads: int,
    ) -> None:
        """The last value goes to `out`, whose rows are padded to whole panels."""
