"""A pass over the tokens of several rows, or of a tree, packed into one sequence with no padding.

Everything but attention treats each token alone. Attention is swapped for a function that puts each token's
key into its row of the KV buffer and lets each query see its own past, and the prefix that all rows share.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from constrain.backends.device import upload, upload_indices
from constrain.backends.exact.attention import attend as attend_exactly
from constrain.backends.exact.patches import PACKED, in_exact_pass
from constrain.backends.transformers.stock.kv_buffer import KVBuffer
from constrain.backends.transformers.stock.runner import Runner

_FEW_QUERIES = 8
"""Rows with no more queries than this share one padded call of attention."""


class Query(NamedTuple):
    """A token of a pass. It attends to the first `trunk` cells of its row, and in a tree to `branch` too."""

    id: int
    row: int
    trunk: int
    branch: tuple[int, ...] = ()

    @property
    def position(self) -> int:
        return self.trunk + len(self.branch) - 1


Write = tuple[int, int, int]
"""A token's number in the pass, and the row and cell where its key goes. A shared token has several."""


class _Group:
    """The queries of some rows, which one call of attention serves."""

    def __init__(self, queries: Sequence[Query], by_row: dict[int, list[int]]) -> None:
        self.rows = slice(min(by_row), max(by_row) + 1)
        height = max(map(len, by_row.values()))
        places = [
            (row - self.rows.start) * height + rank for row in by_row for rank in range(len(by_row[row]))
        ]
        tokens = [*chain.from_iterable(by_row.values())]
        self._queries = [queries[token] for token in tokens]
        self.width = max([query.branch[-1] + 1 if query.branch else query.trunk for query in self._queries])
        self.real = np.array(places)
        self.tokens = np.zeros((self.rows.stop - self.rows.start, height), np.int64)
        self.tokens.put(self.real, tokens)

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        visible = np.zeros((self.tokens.size, self.width), np.bool_)
        # Padding sees one key, since a query that sees none gives NaN.
        visible[:, 0] = True
        for place, query in zip(self.real.tolist(), self._queries, strict=True):
            first = 0 if window is None else max(query.position - window + 1, 0)
            cells = visible[place]
            cells[0], cells[first : query.trunk] = False, True
            if query.branch:
                cells[list(query.branch[max(first - query.trunk, 0) :])] = True
        return visible.reshape(*self.tokens.shape, -1)


class _Pass:
    def __init__(self, kv: KVBuffer, queries: Sequence[Query], writes: Sequence[Write], exact: bool) -> None:
        self._kv, self._exact = kv, exact
        by_row = defaultdict(list)
        for token, query in enumerate(queries):
            by_row[query.row].append(token)
        short = {row: tokens for row, tokens in by_row.items() if len(tokens) <= _FEW_QUERIES}
        parts = [{row: tokens} for row, tokens in by_row.items() if row not in short] + [short] * bool(short)
        self._groups = [_Group(queries, part) for part in parts]
        # Where each token's result lies once the groups' results, padding and all, are laid end to end.
        self._order, offset = np.empty(len(queries), np.int64), 0
        for group in self._groups:
            self._order[group.tokens.ravel()[group.real]] = offset + group.real
            offset += group.tokens.size
        self._writes = np.fromiter(chain.from_iterable(writes), np.int64).reshape(-1, 3).T
        self._tensors: dict[tuple[Any, ...], Any] = {}
        self.layers_seen: list[int] = []

    def _indices(self, device: torch.device) -> list[torch.Tensor]:
        if (device,) not in self._tensors:
            arrays = [*self._writes, self._order, *(group.tokens for group in self._groups)]
            parts = torch.split(
                upload(np.concatenate(arrays, axis=None), device), [each.size for each in arrays]
            )
            self._tensors[device,] = [part.view(each.shape) for part, each in zip(parts, arrays, strict=True)]
        return list(self._tensors[device,])

    def _masks(self, window: int | None, like: torch.Tensor, repeats: int) -> list[torch.Tensor]:
        key = (window, like.device, like.dtype, repeats)
        if key not in self._tensors:
            self._tensors[key] = []
            for group in self._groups:
                hidden = upload(np.tile(~group.visible(window), (1, repeats, 1)), like.device).unsqueeze(1)
                mask = like.new_zeros(*hidden.shape[:3], self._kv.offset + group.width)
                mask[..., self._kv.offset :].masked_fill_(hidden, torch.finfo(like.dtype).min)
                self._tensors[key].append(mask)
        return list(self._tensors[key])

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        stock: str,
        **options: Any,
    ) -> torch.Tensor:
        layer = module.layer_idx
        self.layers_seen.append(layer)
        keys, values = self._kv.keys[layer], self._kv.values[layer]
        tokens, rows, cells, order, *picks = self._indices(query.device)
        keys[rows, :, cells] = key[0].transpose(0, 1)[tokens].to(keys.dtype)
        values[rows, :, cells] = value[0].transpose(0, 1)[tokens].to(values.dtype)

        function, repeats = _attend_folded, query.shape[1] // key.shape[1]
        has_extras = options.get("softcap") or options.get("s_aux") is not None
        if self._exact or stock == "eager" or (has_extras and stock != "sdpa"):
            function, repeats = attend_exactly if self._exact else _stock_attention("eager", module), 1
        masks = self._masks(self._kv.layout.windows[layer], query, repeats)
        by_token, results, prefix = query[0].transpose(0, 1), [], self._kv.prefix_of(layer)
        for group, pick, mask in zip(self._groups, picks, masks, strict=True):
            seen = (group.rows, slice(None), slice(group.width))
            queries, own = by_token[pick].transpose(1, 2), [keys[seen], values[seen]]
            if prefix and function is _attend_folded and len(queries) > 1:
                mixed = _attend_in_two_parts(queries, prefix, own, mask, options.get("scaling"))
            else:
                all_keys, all_values = _joined(prefix, own)
                mixed = function(module, queries, all_keys, all_values, mask, **options)[0]
            results.append(mixed.flatten(0, 1))
        return torch.cat(results)[order].unsqueeze(0)


def _attend_folded(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Heads that share keys become more queries of one head, so the keys are read once and never copied."""
    rows, heads, count, features = query.shape
    folded = query.reshape(rows, key.shape[1], -1, features)
    mixed = scaled_dot_product_attention(folded, key, value, mask, scale=options.get("scaling"))
    return mixed.reshape(rows, heads, count, -1).transpose(1, 2), None


def _joined(prefix: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if not prefix:
        return own
    return [
        torch.cat((head.expand(len(tail), -1, -1, -1), tail), 2)
        for head, tail in zip(prefix, own, strict=True)
    ]


def _attend_in_two_parts(
    query: torch.Tensor,
    prefix: Sequence[torch.Tensor],
    own: Sequence[torch.Tensor],
    mask: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    """Attention over the prefix and each row's own keys. The prefix is read once for all rows."""
    rows, heads, count, features = query.shape
    # This is no fused kernel, so in 16 bits it would round its scores.
    prefix, own = [part.float() for part in prefix], [part.float() for part in own]
    folded = query.float().reshape(rows, len(prefix[0]), -1, features)
    folded = folded * (features**-0.5 if scale is None else scale)
    scores = torch.cat((torch.einsum("rhqf,hkf->rhqk", folded, prefix[0]), folded @ own[0].mT), 3)
    shared, private = scores.add_(mask).softmax(3).tensor_split((prefix[0].shape[1],), 3)
    mixed = torch.einsum("rhqk,hkf->rhqf", shared, prefix[1]) + private @ own[1]
    return mixed.to(query.dtype).reshape(rows, heads, count, -1).transpose(1, 2)


class _ThreadState(threading.local):
    current: _Pass | None = None


_thread = _ThreadState()


def _stock_attention(name: str, module: Any) -> Any:
    if name == "eager":
        return sys.modules[type(module).__module__].eager_attention_forward
    return AttentionInterface()[name]


def _attention(
    stock: str, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    if _thread.current is None:
        function = attend_exactly if in_exact_pass() else _stock_attention(stock, module)
        return function(module, query, key, value, attention_mask, **options)
    return _thread.current.attend(module, query, key, value, stock, **options), None


def _mask(stock: str, *args: Any, **options: Any) -> Any:
    return AttentionMaskInterface()[stock](*args, **options) if _thread.current is None else None


@cache
def _register(stock: str) -> str:
    """A name for our attention. Threads that use the model meanwhile get the `stock` kind through it."""
    name = PACKED + stock
    AttentionInterface.register(name, partial(_attention, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


@contextmanager
def _swapped_attention(config: Any, current: _Pass) -> Iterator[None]:
    stock = config._attn_implementation
    config._attn_implementation, _thread.current = _register(stock), current
    try:
        yield
    finally:
        config._attn_implementation, _thread.current = stock, None


def run_packed(
    runner: Runner, kv: KVBuffer, queries: Sequence[Query], writes: Sequence[Write], wanted: Sequence[int]
) -> torch.Tensor:
    """One pass. Returns the logits of the `wanted` tokens, which ascend."""
    current, model = _Pass(kv, queries, writes, runner.exact), runner.model
    positions = upload_indices([[kv.offset + query.position for query in queries]], runner.device)
    ids = [query.id for query in queries]
    with _swapped_attention(model.config.get_text_config(decoder=True), current):
        logits, _ = runner.forward(ids, None, wanted, position_ids=positions, use_cache=False)
    if current.layers_seen != list(range(len(kv.keys))):
        raise TypeError("the model does not take its attention from transformers' registry")
    return logits


def can_pack(runner: Runner, kv: KVBuffer) -> bool:
    """Whether the model works with our attention and goes by the positions that it is given."""
    if getattr(runner.model.config.get_text_config(decoder=True), "attention_chunk_size", None):
        return False
    # Tokens 1 and 3 are the same text in different places of the pass.
    first, second = runner.probe_token, runner.probe_token + 1
    queries = [
        Query(first, 0, 1),
        Query(second, 0, 1, (1,)),
        Query(first, 0, 1, (2,)),
        Query(second, 0, 1, (3,)),
    ]
    kv.reserve(1, len(queries))
    try:
        with runner.probing():
            logits = run_packed(runner, kv, queries, [(n, 0, n) for n in range(4)], [1, 3]).float()
    except (TypeError, AttributeError, KeyError, IndexError, RuntimeError, ValueError):
        return False
    return bool((logits[0] - logits[1]).norm() <= 0.01 * (logits[0] - logits[0].mean()).norm())
