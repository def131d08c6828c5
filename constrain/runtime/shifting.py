"""Keys and values as whole tensors, for saving a context and for shifting one."""

import torch
from torch import Tensor

from constrain.runtime.kernels.interface import PAGE_SIZE
from constrain.runtime.kv_pool import BlockTable, Ids, KVPool, Unshifted
from constrain.runtime.model import Model


def read_context(model: Model, table: BlockTable, length: int) -> tuple[Tensor, Tensor]:
    """The first tokens' [keys or values, layer, head, token, feature] as first computed, and their moves."""
    block = torch.cat([model.kernels.read_page(page.data) for page in table], 3)[:, :, :, :length]
    moved = torch.zeros(length, dtype=torch.long)
    if (unshifted := table[0].unshifted) is not None:
        end = len(unshifted.moved)
        block[0, :, :, :end], moved[:end] = unshifted.keys, unshifted.moved
    return block, moved


def write_context(model: Model, pool: KVPool, ids: Ids, block: Tensor, moved: Tensor) -> BlockTable:
    """Put what `read_context` gave into the pool. `moved` covers only the tokens that a shift has kept."""
    table, known, _ = pool.insert(ids)
    if shifted := len(moved):
        keys, block = block[0, :, :, :shifted].clone(), block.clone()
        table[0].unshifted = table[0].unshifted or Unshifted(keys, moved)
        for layer, before, after in zip(model.layers, keys, block[0], strict=True):
            after[:, :shifted] = turn_keys(before, layer.attention.rotary.frequencies, -moved)
    for index in range(known // PAGE_SIZE, len(table)):
        model.kernels.write_page(table[index].data, block[:, :, :, index * PAGE_SIZE :][:, :, :, :PAGE_SIZE])
    return table


def turn_keys(keys: Tensor, frequencies: Tensor, distances: Tensor, *, interleaved: bool = False) -> Tensor:
    """The keys, [..., token, feature], as they would be if each token stood `distances` later."""
    pairs = len(frequencies)
    angles = distances[:, None].double() * frequencies.double()
    cos, sin = angles.cos().float().to(keys.device), angles.sin().float().to(keys.device)
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    x, y = keys[..., first].float(), keys[..., second].float()
    turned = keys.clone()
    turned[..., first], turned[..., second] = x * cos - y * sin, y * cos + x * sin
    return turned
