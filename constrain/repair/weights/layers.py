"""Rounds a model one decoder layer at a time. Only that layer and one tree's tokens are ever on the device.

The tokens go through the reference's layers and through the rounded ones, side by side. Each matrix is fitted
to give the reference's outputs from the rounded model's inputs, so it makes up for the errors before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from constrain.repair.folder import staged
from constrain.repair.targets import Example
from constrain.repair.weights.gptq import Grid, Rounded, round_matrix
from constrain.repair.weights.tree import TokenTree, pack

_TOKENS_IN_A_TREE = 2048
_ANSWER_WEIGHT = 1.0
_RESIDUAL = True
_LEAST_DOUBT = 1e-3
_CPU = torch.device("cpu")

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments of a layer, but for its hidden states."""


@dataclass
class _Batch:
    calls: list[Call]
    weights: Tensor
    reference: Tensor
    rounded: Tensor
    """The hidden states before the next layer, in each of the two models."""


class _StopForward(Exception):
    """Ends a forward pass that has gone as far as is needed."""


def decoder_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of layers, and its name in the model."""
    decoder, count = model.get_decoder(), model.config.get_text_config().num_hidden_layers
    layers = next(each for each in decoder.modules() if isinstance(each, nn.ModuleList) and len(each) == count)
    return next(name for name, module in model.named_modules() if module is layers), layers


@torch.no_grad()
def round_layers(
    model: Any, examples: Sequence[Example], precision: str, folder: Path, advance: Callable[[], None]
) -> None:
    """Save each layer's matrices in `folder`. Layers that are there already are only run."""
    device = torch.device("cuda") if torch.cuda.is_available() else _CPU
    grid, (prefix, layers) = Grid(precision, device), decoder_layers(model)
    for name, parameter in model.named_parameters():
        if not name.startswith(f"{prefix}."):
            parameter.data = parameter.data.float()
    batches = [_start(model, layers, tree) for tree in pack(examples, _TOKENS_IN_A_TREE)]
    probe = _start(model, layers, TokenTree([0], [0], [1], [1]))
    for index, layer in enumerate(layers):
        pair = _LayerPair(layer, index, device)
        if not (path := folder / f"layer-{index}.pt").exists():
            matrices = {f"{prefix}.{index}.{name}": tuple(each) for name, each in pair.fit(batches, probe, grid)}
            with staged(path) as partial:
                torch.save(matrices, partial)
        for name, rounded in _read_layer(path):
            pair.set(name.removeprefix(f"{prefix}.{index}."), grid.values(send_to_device(rounded, device)))
        for batch in batches:
            batch.reference = pair.run(pair.reference, batch.reference, batch).cpu()
            batch.rounded = pair.run(pair.rounded, batch.rounded, batch).cpu()
        advance()


def read_layers(folder: Path) -> Iterator[tuple[str, Rounded]]:
    """The matrices that `round_layers` saved, by the name of their module."""
    return (each for path in folder.glob("layer-*.pt") for each in _read_layer(path))


def _read_layer(path: Path) -> list[tuple[str, Rounded]]:
    return [(name, Rounded(*each)) for name, each in torch.load(path, _CPU).items()]


def token_weights(tree: TokenTree) -> Tensor:
    """How much each token counts in the Hessian.

    Counted for every case, a few-shot prefix would drown the cases' own text, so a token counts as the root
    of the number that share it. The tokens before a choice get as much again as all, by how open it is.
    """
    weights = torch.tensor(tree.counts).sqrt()
    doubt = torch.zeros_like(weights)
    for node, target in tree.targets:
        doubt[node] += max(1 - float((target.probabilities**2).sum()), _LEAST_DOUBT) ** 0.5
    return weights + doubt * _ANSWER_WEIGHT * weights.sum() / doubt.sum() if tree.targets else weights


def _start(model: Any, layers: nn.ModuleList, tree: TokenTree) -> _Batch:
    """Run the model with its layers left out, to learn what each of them would be given."""
    calls: list[Call] = []

    def record(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
        calls.append((arguments, options))
        states.append(hidden)
        return hidden

    states: list[Tensor] = []
    with ExitStack() as patches:
        for layer in layers:
            patches.enter_context(patch.object(layer, "forward", record))
        model.get_decoder()(**tree.inputs(_CPU))
    return _Batch(calls, token_weights(tree), states[0], states[0])


def _matrix(module: Any) -> Tensor:
    """[output, input]"""
    weight: Tensor = module.weight.data
    return weight.T if isinstance(module, Conv1D) else weight


class _LayerPair:
    """Two copies of a layer in float32, of which one is being rounded."""

    def __init__(self, layer: nn.Module, index: int, device: torch.device) -> None:
        self._index, self._device = index, device
        self.reference = deepcopy(layer).to(device, torch.float32)
        self.rounded = deepcopy(self.reference)

    def run(self, layer: nn.Module, hidden: Tensor, batch: _Batch) -> Tensor:
        arguments, options = send_to_device(batch.calls[self._index], self._device)
        output: Tensor = layer(hidden.to(self._device), *arguments, **options)
        return output

    def set(self, name: str, values: Tensor) -> None:
        _matrix(self.rounded.get_submodule(name)).copy_(values)

    def fit(self, batches: list[_Batch], probe: _Batch, grid: Grid) -> Iterator[tuple[str, Rounded]]:
        groups = self._groups(probe)
        for names in groups:
            weights = [_matrix(self.reference.get_submodule(name)) for name in names]
            weight = torch.cat(weights)
            hessian = weight.new_zeros(weight.shape[1], weight.shape[1])
            if _RESIDUAL and names is groups[-1]:
                drift = torch.zeros_like(weight)
                for batch in batches:
                    got = []
                    with self.rounded.get_submodule(names[0]).register_forward_pre_hook(lambda _, a: got.append(a[0][0])):
                        error = (self.run(self.reference, batch.reference, batch) - self.run(self.rounded, batch.rounded, batch))[0]
                    weighted = got[0] * batch.weights[:, None]
                    hessian.addmm_(got[0].T, weighted)
                    drift.addmm_(error.T, weighted)
            else:
                cross = torch.zeros_like(hessian)
                for batch in batches:
                    ours = self._inputs(self.rounded, names[0], batch.rounded, batch)
                    theirs = self._inputs(self.reference, names[0], batch.reference, batch)
                    weighted = ours * batch.weights.to(self._device)[:, None]
                    hessian.addmm_(ours.T, weighted)
                    cross.addmm_((theirs - ours).T, weighted)
                drift = weight @ cross
            for name, each, part in zip(names, weights, drift.split([len(w) for w in weights]), strict=True):
                rounded = round_matrix(each, hessian, part, grid)
                self.set(name, grid.values(rounded))
                yield name, rounded

    def _groups(self, probe: _Batch) -> list[list[str]]:
        """The linear layers in the order in which they run. Those that read the same input are one group."""
        names = {each: name for name, each in self.reference.named_modules() if type(each) in (nn.Linear, Conv1D)}
        groups: dict[Tensor, list[str]] = {}

        def record(module: Any, arguments: tuple[Tensor, ...]) -> None:
            groups.setdefault(arguments[0], []).append(names[module])

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(record))
            self.run(self.reference, probe.reference, probe)
        return list(groups.values())

    def _inputs(self, layer: nn.Module, name: str, hidden: Tensor, batch: _Batch) -> Tensor:
        """[token, feature] at a linear layer."""
        found = []

        def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            found.append(arguments[0].flatten(0, -2))
            raise _StopForward

        with layer.get_submodule(name).register_forward_pre_hook(stop), suppress(_StopForward):
            self.run(layer, hidden, batch)
        return found[0]
