"""Distils the reference's distributions over valid tokens into a LoRA on the quantized model."""

import gc
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from constrain.audit.run.progress import progress_bar
from constrain.backends.transformers.loading import load, model_errors
from constrain.repair.folder import staged
from constrain.repair.targets import Example
from constrain.repair.weights.layers import decoder_layers
from constrain.repair.weights.tree import ATTENTION, TokenTree, pack

_RANK = 8
_PEAK_RATE = 2e-4
_WARM_UP = 0.1
_CASES_A_STEP = 32
_EPOCHS = 3
_TOKENS_IN_A_TREE = 1024
_SAVE_SECONDS = 20


def save_adapter(
    base: Path,
    cases: Sequence[list[Example]],
    *,
    steps: int | None,
    seed: int,
    published: Path,
    progress: bool,
) -> None:
    """Train on the checkpoint `base`, and write `base/adapter`, which names `published` as its model."""
    gc.collect()
    with model_errors("train the adapter"):
        model = _with_new_adapter(base, seed)
        _train(model, _batches(cases, steps, seed), base.with_name(f"{base.name}-training.pt"), progress)
        model.active_peft_config.base_model_name_or_path = model.config.name_or_path = str(published)
        with staged(base / "adapter") as partial:
            model.save_pretrained(partial, save_embedding_layers=False)


def _with_new_adapter(base: Path, seed: int) -> Any:
    model, _ = load(base, None, None, None, {"attn_implementation": ATTENTION})
    if model.device.type != "cpu":
        _recompute_activations(model)
    config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config)


def _recompute_activations(model: Any) -> None:
    """That saves a GPU's memory. Only the decoder layers are set to train, so dropout stays off."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in decoder_layers(model)[1]:
        layer.training = True


def _batches(cases: Sequence[list[Example]], steps: int | None, seed: int) -> list[list[Example]]:
    size, chance = min(_CASES_A_STEP, len(cases)), random.Random(seed)
    wanted = size * (steps or -(-_EPOCHS * len(cases) // size))
    order = [case for _ in range(0, wanted, len(cases)) for case in chance.sample(cases, len(cases))]
    return [[each for case in order[at : at + size] for each in case] for at in range(0, wanted, size)]


def _train(model: Any, batches: list[list[Example]], path: Path, progress: bool) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained)
    # Small gradients would vanish in float16.
    scaler = torch.GradScaler(model.device.type, init_scale=256, enabled=model.dtype == torch.float16)
    parts: list[Any] = [torch.nn.ParameterList(trained), optimizer, scaler]
    done = 0
    if path.exists():
        done, states = torch.load(path, model.device)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    saved = time.monotonic()
    with (
        progress_bar("adapter", done, len(batches), shown=progress, unit="steps") as advance,
        torch.enable_grad(),
    ):
        for step in range(done, len(batches)):
            rising, falling = (step + 1) / (_WARM_UP * len(batches)), 1 - step / len(batches)
            optimizer.param_groups[0]["lr"] = _PEAK_RATE * min(rising, falling)
            for tree in pack(batches[step], _TOKENS_IN_A_TREE):
                scaler.scale(_cross_entropy(model, tree) / len(batches[step])).backward()  # type: ignore[no-untyped-call]
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step + 1 == len(batches) or time.monotonic() - saved >= _SAVE_SECONDS:
                with staged(path) as partial:
                    torch.save((step + 1, [part.state_dict() for part in parts]), partial)
                saved = time.monotonic()
            advance()


def _cross_entropy(model: Any, tree: TokenTree) -> Tensor:
    """Over the valid tokens, added up over the targets. It is their KL, but for a constant."""
    nodes, targets = zip(*tree.targets, strict=True)
    wanted = torch.tensor(nodes, device=model.device)
    logits = model(**tree.inputs(model.device), logits_to_keep=wanted).logits[0].float()
    tokens = pad_sequence([torch.from_numpy(each.tokens).long() for each in targets], True, -1)
    theirs = pad_sequence([torch.from_numpy(each.probabilities) for each in targets], True)
    tokens, theirs = tokens.to(logits.device), theirs.to(logits.device)
    valid = logits.gather(1, tokens.clamp_min(0)).masked_fill(tokens < 0, torch.finfo(logits.dtype).min / 2)
    loss: Tensor = -(theirs * valid.log_softmax(1)).sum()
    return loss
