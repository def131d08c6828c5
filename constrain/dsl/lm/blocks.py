"""Blocks and roles. A `with` says which are wanted; an `lm` opens and closes them at its next `+`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from constrain._arguments import shown
from constrain.decoding import Context
from constrain.dsl.lm.captures import check_name
from constrain.dsl.values.functions import in_stateless_function
from constrain.dsl.values.grammars import Grammar, as_grammar
from constrain.errors import UsageError


@dataclass(eq=False, slots=True)
class Block:
    """One `with` statement."""

    name: str | None = None
    role: str | None = None
    opener: Grammar = field(default_factory=Grammar)
    closer: Grammar = field(default_factory=Grammar)
    silent: bool = False
    left: bool = False
    """Whether the statement has ended."""

    detached: bool = False
    """Whether there is no statement: the block was loaded from a file, or opened by `lm.chat`."""


class OpenBlock(NamedTuple):
    """A block that an `lm` has opened, and the context before its opener."""

    block: Block
    start: Context


entered_blocks: ContextVar[tuple[Block, ...]] = ContextVar("entered_blocks", default=())


def plan(
    opened: tuple[OpenBlock, ...], entered: tuple[Block, ...]
) -> tuple[tuple[OpenBlock, ...], list[Block]]:
    """The open blocks that stay open, and the blocks to open after them.

    A block that another thread is still inside stays open, as does a detached one, until this thread wants a
    role in its place. A `with` that is like a detached block takes it over.
    """
    wanted = list(entered)
    kept = []
    for block, start in opened:
        if block.detached and not block.left and wanted and _alike(block, wanted[0]):
            block = wanted[0]
        if block in wanted:
            wanted.remove(block)
        elif block.left or ((block.role or block.detached) and any(each.role for each in wanted)):
            break
        kept.append(OpenBlock(block, start))
    return tuple(kept), wanted


def _alike(first: Block, second: Block) -> bool:
    return (first.name, first.role, first.closer.parts) == (second.name, second.role, second.closer.parts)


@contextmanager
def _entered(block: Block) -> Iterator[None]:
    if in_stateless_function():
        raise UsageError("a stateless function cannot hold roles or other blocks")
    outer = entered_blocks.get()
    if block.role and (around := next((each.role for each in outer if each.role), None)):
        raise UsageError(f"roles cannot be nested: {block.role!r} is inside {around!r}")
    token = entered_blocks.set((*outer, block))
    try:
        yield
    finally:
        block.left = True
        entered_blocks.reset(token)


def block(
    name: str | None = None, opener: str | Grammar | None = None, closer: str | Grammar | None = None
) -> AbstractContextManager[None]:
    """Put `opener` and `closer` around what is added inside the `with`, and capture it all under `name`."""
    if name is not None:
        check_name(name)
    first = Grammar() if opener is None else as_grammar(opener, "the opener of a block")
    last = Grammar() if closer is None else as_grammar(closer, "the closer of a block")
    return _entered(Block(name, opener=first, closer=last))


def role(role: str) -> AbstractContextManager[None]:
    """A message of this role, laid out by the tokenizer's chat template."""
    if not isinstance(role, str) or not role:
        raise UsageError(f"a role must be a name such as 'user', not {shown(role)}")
    return _entered(Block(role=role))


def system() -> AbstractContextManager[None]:
    """The system's message."""
    return role("system")


def user() -> AbstractContextManager[None]:
    """A message from the user."""
    return role("user")


def assistant() -> AbstractContextManager[None]:
    """A message from the model."""
    return role("assistant")


def silent() -> AbstractContextManager[None]:
    """Echo nothing of what is added inside the `with`."""
    return _entered(Block(silent=True))
