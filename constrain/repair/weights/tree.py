"""Sequences packed into one row of tokens, in which a prefix that they share stands once.

All of a transformer but attention treats each token alone. So a model can run such a row, given each token's
position and an attention that lets a token see only its ancestors.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from constrain._sequences import common_length
from constrain.errors import ModelError
from constrain.repair.targets import Example, Target

ATTENTION = "constrain_tree"
"""The `attn_implementation` of a model that is given a tree."""

_QUERIES_AT_ONCE = 128


@dataclass
class TokenTree:
    """The nodes are in depth-first order."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """For each node, the first later one that does not descend from it."""

    counts: list[int] = field(default_factory=list)
    """How many sequences pass through each node."""

    targets: list[tuple[int, Target]] = field(default_factory=list)
    """Each with the node whose logits it is about."""

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """The arguments of the model's forward pass."""
        ids, positions, ends = torch.tensor([self.ids, self.positions, self.ends], device=device)
        return {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "use_cache": False,
            "token_tree": (positions, ends),
        }


def pack(examples: Iterable[Example], tokens: int) -> Iterator[TokenTree]:
    """Trees with about so many `tokens` besides those of their first sequence."""
    tree, path, limit = TokenTree(), list[int](), 0
    for ids, targets in sorted(examples, key=lambda example: example.ids):
        if path and len(tree.ids) >= limit:
            yield tree
            tree, path = TokenTree(), []
        if not path:
            limit = len(ids) + tokens
        del path[common_length(tuple(tree.ids[node] for node in path), ids) :]
        for position in range(len(path), len(ids)):
            path.append(len(tree.ids))
            tree.ids.append(ids[position])
            tree.positions.append(position)
            tree.ends.append(0)
            tree.counts.append(0)
        for node in path:
            tree.ends[node] = len(tree.ids)
            tree.counts[node] += 1
        tree.targets += [(path[target.position], target) for target in targets]
    if path:
        yield tree


def check_attention(model: Any) -> None:
    """Raise unless attention, by a function that can be replaced, is all that mixes the model's tokens."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    is_plain = set(kinds) <= {"full_attention", "sliding_attention"} and model.is_backend_compatible()
    modules = model.get_decoder().modules()
    if not is_plain or any(isinstance(each, torch.nn.Conv1d) or hasattr(each, "sinks") for each in modules):
        raise ModelError(
            f"cannot repair a {type(model).__name__}: its layers must use transformers' standard attention"
        )


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    token_tree: tuple[Tensor, Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Each block of queries gathers only the keys that some of them see, so other branches cost nothing."""
    positions, ends = token_tree
    repeats, scale = query.shape[1] // key.shape[1], scaling or query.shape[-1] ** -0.5
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    blocks = []
    for start in range(0, len(ends), _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, len(ends))
        asking = torch.arange(start, stop, device=ends.device)[:, None]
        seen = (ends[:stop] > start).nonzero()[:, 0]
        visible = (seen <= asking) & (asking < ends[seen])
        if sliding_window:
            visible &= positions[asking] - positions[seen] < sliding_window
        queries, keys, values = (
            query[:, :, start:stop],
            key.index_select(2, seen),
            value.index_select(2, seen),
        )
        bias = torch.where(visible, 0.0, -math.inf).to(query.dtype)
        if softcap:
            # torch's attention has no soft cap, so what the cap takes off each score goes into the bias.
            scores = queries @ keys.mT * scale
            bias = bias + (torch.tanh(scores / softcap) * softcap - scores)
        blocks.append(scaled_dot_product_attention(queries, keys, values, bias, scale=scale))
    return torch.cat(blocks, 2).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
