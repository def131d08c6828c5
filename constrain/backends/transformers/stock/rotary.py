"""Moves keys to other positions by rotating them, for models whose only sense of position is rotary."""

from functools import cached_property
from typing import NamedTuple

import torch

from constrain.backends.transformers.stock.kv_buffer import KVBuffer
from constrain.backends.transformers.stock.runner import Runner
from constrain.runtime.shifting import turn_keys

_PROBE_DISTANCE = 50
_PROBE_TOLERANCE = 0.05


class _Rotation(NamedTuple):
    """How one layer rotates its keys. With no frequencies it leaves them alone."""

    frequencies: torch.Tensor
    interleaved: bool

    def apply(self, keys: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        return turn_keys(keys, self.frequencies, distances, interleaved=self.interleaved)


class Rotary:
    """Finds out from the model itself how each layer rotates, so no family or scaling needs its own rule."""

    def __init__(self, runner: Runner, context_size: int | None) -> None:
        self._runner = runner
        self._distance = min(_PROBE_DISTANCE, (context_size or _PROBE_DISTANCE) - 1)

    @cached_property
    def rotations(self) -> list[_Rotation] | None:
        """One for each layer, or None if rotating the keys does not give those of another position."""
        model = self._runner.model
        tables = [table for name, table in model.named_buffers() if name.endswith("inv_freq")]
        if not tables:
            return None
        candidates = [_Rotation(torch.empty(0), False)]
        candidates += [_Rotation(table.cpu().double(), mixed) for table in tables for mixed in (False, True)]
        # A lone token attends to itself only, so the two passes differ only in the rotation of the keys.
        with self._runner.probing():
            token = [self._runner.probe_token]
            here, there = (
                self._runner.forward(
                    token, None, [0], position_ids=torch.tensor([[at]], device=self._runner.device)
                )[1]
                for at in (0, self._distance)
            )
        rotations = []
        for near, far in zip(here.layers, there.layers, strict=True):
            fitting = [
                rotation for rotation in candidates if 2 * len(rotation.frequencies) <= near.keys.shape[-1]
            ]
            errors = [
                _error(rotation.apply(near.keys, torch.tensor([self._distance])), far.keys)
                for rotation in fitting
            ]
            if not max(min(errors), _error(near.values, far.values)) < _PROBE_TOLERANCE:
                return None
            rotations.append(fitting[errors.index(min(errors))])
        return rotations

    def move_back(self, kv: KVBuffer, moved: torch.Tensor) -> None:
        """Rotate the key at each of the first positions of row 0 back by as many places as `moved` says."""
        assert self.rotations is not None
        for rotation, keys in zip(self.rotations, kv.keys, strict=True):
            keys[:, :, : len(moved)] = rotation.apply(keys[:, :, : len(moved)], -moved)


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))
