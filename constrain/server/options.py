"""How a server is set up. The defaults are those of the command."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    name: str
    """What requests call the model."""

    api_key: str | None = None
    heal: bool = True
    batch_size: int = 32
    max_queue: int = 256
    max_body: int = 1 << 20
    max_context: int | None = None
    compile_seconds: int = 10
    drain_seconds: int = 30
