"""Rounds a model one decoder layer at a time. Only that layer and one tree's tokens are ever on the device.

The tokens go through the reference's layers and through the rounded ones, side by side. Each matrix is fitted
to give the reference's outputs from the rounded model's inputs, so it makes up for the errors before it.
"""

from collections.abc import Iterator, Sequence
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

from constrain.audit.run.progress import progress_bar
from constrain.repair.folder import staged
from constrain.repair.targets import Example
from constrain.repair.weights.gptq import Grid, Rounded, round_matrices
from constrain.repair.weights.tree import TokenTree, pack

_TOKENS_IN_A_TREE = 4096
_LEAST_UNCERTAINTY = 1e-3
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
    layers = next(
        each for each in decoder.modules() if isinstance(each, nn.ModuleList) and len(each) == count
    )
    return next(name for name, module in model.named_modules() if module is layers), layers


@torch.no_grad()
def round_layers(
    model: Any, examples: Sequence[Example], precision: str, folder: Path, progress: bool
) -> None:
    """Save each layer's matrices in `folder`, and the hidden states after the last, to resume from."""
    device = torch.device("cuda") if torch.cuda.is_available() else _CPU
    grid, (prefix, layers) = Grid(precision, device), decoder_layers(model)
    for name, parameter in model.named_parameters():
        if not name.startswith(f"{prefix}."):
            parameter.data = parameter.data.float()
    batches = [_start(model, layers, tree) for tree in pack(examples, _TOKENS_IN_A_TREE)]
    probe, done = _start(model, layers, TokenTree([0], [0], [1], [1])), 0
    if (states := folder / "states.pt").exists():
        done, saved = torch.load(states)
        for batch in batches:
            batch.reference, batch.rounded = saved.pop(0)
    with progress_bar("rounding", done, len(layers), shown=progress, unit="layers") as advance:
        for index in range(done, len(layers)):
            matrices = _LayerPair(layers[index], index, device).round(batches, probe, grid)
            named = {f"{prefix}.{index}.{name}": tuple(each) for name, each in matrices.items()}
            with staged(folder / f"layer-{index}.pt") as partial:
                torch.save(named, partial)
            with staged(states) as partial:
                torch.save((index + 1, [(batch.reference, batch.rounded) for batch in batches]), partial)
            advance()


def read_layers(folder: Path) -> Iterator[tuple[str, Rounded]]:
    """The matrices that `round_layers` saved, by the name of their module."""
    for path in folder.glob("layer-*.pt"):
        for name, each in torch.load(path, _CPU).items():
            yield name, Rounded(*each)


def token_weights(tree: TokenTree) -> Tensor:
    """How much each token counts in the Hessian.

    Counted for every case, a few-shot prefix would drown the cases' own text, so a token counts as the root
    of the number that share it. The same total weight is then added over the positions of choices, in
    proportion to the reference's uncertainty there.
    """
    weights = torch.tensor(tree.counts).sqrt()
    uncertainty = torch.zeros_like(weights)
    for node, target in tree.targets:
        uncertainty[node] += max(1 - float((target.probabilities**2).sum()), _LEAST_UNCERTAINTY) ** 0.5
    return weights + uncertainty * weights.sum() / uncertainty.sum() if tree.targets else weights


def _start(model: Any, layers: nn.ModuleList, tree: TokenTree) -> _Batch:
    """Run the model with its layers left out, to learn what each of them would be given."""
    calls: list[Call] = []
    states: list[Tensor] = []

    def record(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
        calls.append((arguments, options))
        states.append(hidden)
        return hidden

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
        self._reference = deepcopy(layer).to(device, torch.float32)
        self._rounded = deepcopy(self._reference)

    def round(self, batches: list[_Batch], probe: _Batch, grid: Grid) -> dict[str, Rounded]:
        """Round the layer's matrices in the order in which they run, and take the batches past it."""
        outputs = [self._run(self._reference, batch.reference, batch).cpu() for batch in batches]
        groups, matrices = self._groups(probe), dict[str, Rounded]()
        for names in groups:
            weights = [_matrix(self._rounded.get_submodule(name)) for name in names]
            if names is groups[-1] and len(names) == 1 and self._adds_to_output(names[0], probe):
                # This matrix can also take back the error that the residual stream has gathered.
                hessian, correlation = self._against_outputs(names[0], batches, outputs)
            else:
                hessian, input_correlation = self._against_inputs(names[0], batches)
                correlation = torch.cat(weights) @ input_correlation
            matrices |= zip(names, round_matrices(weights, hessian, correlation, grid), strict=True)
            for name, weight in zip(names, weights, strict=True):
                weight.copy_(grid.values(matrices[name]))
        for batch, output in zip(batches, outputs, strict=True):
            batch.reference, batch.rounded = output, self._run(self._rounded, batch.rounded, batch).cpu()
        return matrices

    def _against_inputs(self, name: str, batches: list[_Batch]) -> tuple[Tensor, Tensor]:
        def errors(batch: _Batch) -> tuple[Tensor, Tensor]:
            ours = self._inputs(self._rounded, name, batch.rounded, batch)
            return ours, self._inputs(self._reference, name, batch.reference, batch) - ours

        return _moments(batches, map(errors, batches))

    def _against_outputs(
        self, name: str, batches: list[_Batch], outputs: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        def errors(batch: _Batch, wanted: Tensor) -> tuple[Tensor, Tensor]:
            ours = self._run(self._rounded, batch.rounded, batch)
            return inputs.pop(), wanted.to(self._device) - ours

        inputs: list[Tensor] = []
        with self._rounded.get_submodule(name).register_forward_pre_hook(
            lambda _, given: inputs.extend(given)
        ):
            return _moments(batches, map(errors, batches, outputs))

    def _run(self, layer: nn.Module, hidden: Tensor, batch: _Batch) -> Tensor:
        arguments, options = send_to_device(batch.calls[self._index], self._device)
        output: Tensor = layer(hidden.to(self._device), *arguments, **options)
        return output

    def _inputs(self, layer: nn.Module, name: str, hidden: Tensor, batch: _Batch) -> Tensor:
        found: list[Tensor] = []

        def stop(_: nn.Module, given: tuple[Tensor, ...]) -> None:
            found.extend(given)
            raise _StopForward

        with layer.get_submodule(name).register_forward_pre_hook(stop), suppress(_StopForward):
            self._run(layer, hidden, batch)
        return found[0]

    def _groups(self, probe: _Batch) -> list[list[str]]:
        """The linear layers in the order in which they run. Those that read the same input are one group."""
        modules = self._reference.named_modules()
        names = {module: name for name, module in modules if type(module) in (nn.Linear, Conv1D)}
        groups: dict[Tensor, list[str]] = {}

        def record(module: nn.Module, given: tuple[Tensor, ...]) -> None:
            groups.setdefault(given[0], []).append(names[module])

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(record))
            self._run(self._reference, probe.reference, probe)
        return list(groups.values())

    def _adds_to_output(self, name: str, probe: _Batch) -> bool:
        """Whether a linear layer's output is added to the decoder layer's as it is. Gemma normalizes it."""
        before = self._run(self._reference, probe.reference, probe)
        with self._reference.get_submodule(name).register_forward_hook(lambda _, given, output: output + 1):
            return bool((self._run(self._reference, probe.reference, probe) - before - 1).abs().max() < 0.01)


def _moments(batches: list[_Batch], pairs: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """From each batch's inputs x and errors e, the weighted sums of x xᵀ and of e xᵀ over the tokens."""
    hessian = correlation = torch.zeros(())
    for batch, pair in zip(batches, pairs, strict=True):
        inputs, errors = (each.flatten(0, -2) for each in pair)
        weighted = inputs * batch.weights.to(inputs.device)[:, None]
        hessian, correlation = hessian + inputs.T @ weighted, correlation + errors.T @ weighted
    return hessian, correlation
