def instruction_sets() -> list[str]:
    """Those that this processor has, the fastest first. All give the same bits."""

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
