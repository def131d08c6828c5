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
