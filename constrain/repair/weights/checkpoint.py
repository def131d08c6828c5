"""Reads the model that is to be repaired, and writes it as an ordinary bitsandbytes checkpoint."""

import gc
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from constrain.audit.records import AuditSettings
from constrain.backends.transformers.describing import DTYPES, identify, precision_of
from constrain.backends.transformers.loading import load, model_errors
from constrain.errors import UsageError
from constrain.repair.folder import staged
from constrain.repair.targets import Example
from constrain.repair.weights.gptq import BLOCK_SIZE, Rounded
from constrain.repair.weights.layers import read_layers, round_layers
from constrain.repair.weights.tree import ATTENTION, check_attention


class Source:
    """The original weights. Making one raises if they cannot be repaired."""

    def __init__(self, settings: AuditSettings, precision: str) -> None:
        # Its bar would garble the repair's own.
        logging.disable_progress_bar()
        self._name, self._precision = settings.model, precision
        self._pinned = {"revision": settings.revision} if settings.revision else {}
        model = self._as_stored()
        if (found := precision_of(model)) not in DTYPES:
            raise UsageError(
                f"{self._name} is saved in {found}; a repair needs the weights that it was made from"
            )
        if hasattr(model, "peft_config"):
            raise UsageError(f"{self._name} is an adapter; merge it into its model, and repair that")
        check_attention(model)
        self.weights_hash, self._dtype = identify(model).weights_hash, model.dtype

    def _as_stored(self) -> Any:
        return load(self._name, None, None, None, self._pinned | {"dtype": "auto", "device": "cpu"})[0]

    def save_rounded(self, examples: Sequence[Example], folder: Path, *, progress: bool) -> None:
        (saved := folder.with_name(f"{folder.name}-layers")).mkdir(exist_ok=True)
        gc.collect()
        model = self._as_stored()
        model.set_attn_implementation(ATTENTION)
        with model_errors("round the weights"):
            round_layers(model, examples, self._precision, saved, progress)
        del model
        self.save(read_layers(saved), folder)

    def save(self, matrices: Iterable[tuple[str, Rounded]], folder: Path) -> None:
        """The plain quantized model, with these matrices in place of its own."""
        gc.collect()
        model, tokenizer = load(self._name, None, self._precision, None, self._pinned)
        for name, rounded in matrices:
            _replace(model.get_submodule(name), rounded)
        # On a CPU the embeddings were widened to float32, and would be saved at twice their size.
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.itemsize > self._dtype.itemsize:
                parameter.data = parameter.data.to(self._dtype)
        with staged(folder) as partial, model_errors(f"write {partial}"):
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)


def _replace(layer: Any, rounded: Rounded) -> None:
    """A layer that transformers has left in floats stays so."""
    weight = layer.weight
    codes, scales = (each.to(weight.device) for each in rounded)
    match type(layer).__name__:
        case "Linear8bitLt":
            weight.data = weight.CB = (codes.short() - 127).to(torch.int8)
            weight.SCB = scales
        case "Linear4bit":
            pairs = torch.nn.functional.pad(codes.flatten(), (0, codes.numel() % 2)).view(-1, 2)
            weight.data = pairs[:, :1] << 4 | pairs[:, 1:]
            weight.quant_state.absmax, weight.quant_state.blocksize = scales, BLOCK_SIZE
