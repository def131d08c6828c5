"""The parts that make weights, each against plain transformers, bitsandbytes or a slow reference."""

import random

import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM

from constrain.audit.records import AuditSettings
from constrain.errors import ModelError
from constrain.repair.targets import Example, Target, within_tokens
from constrain.repair.weights import adapter, gptq, layers, tree
from constrain.repair.weights.checkpoint import Source
from tests.tiny_models import tiny_folder, tiny_model, tiny_tokenizer

CPU = torch.device("cpu")


def examples(count, seed=0):
    """They share a prefix, and some share more."""
    chance, prefix = random.Random(seed), tuple(range(10, 30))
    tails = [chance.choices(range(40, 52), k=chance.randint(1, 12)) for _ in range(count)]
    choice = np.array([5, 6], np.int32), np.array([0.5, 0.5], np.float32)
    return [Example((*prefix, *tail), [Target(len(prefix) + len(tail) - 1, *choice)]) for tail in tails]


@torch.no_grad()
def last_log_probs(model, some):
    rows = [model(torch.tensor([each.ids], device=model.device)).logits[0, -1] for each in some]
    return torch.stack(rows).float().cpu().log_softmax(1)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3", "cohere", "gpt2"])
def test_a_tree_gives_the_logits_of_its_sequences_run_alone(family, monkeypatch):
    monkeypatch.setattr(tree, "_QUERIES_AT_ONCE", 7)
    # Only eager attention applies Gemma 2's soft cap, and only a low one shows.
    cap = {"attn_logit_softcapping": 1.0} if family == "gemma2" else {}
    model, some = tiny_model(family, device="cpu", attn_implementation="eager", **cap), examples(12)
    wanted = last_log_probs(model, sorted(some, key=lambda each: each.ids))
    model.set_attn_implementation(tree.ATTENTION)
    trees = list(tree.pack(some, 30))
    with torch.no_grad():
        found = [model(**each.inputs(CPU)).logits[0, [node for node, _ in each.targets]] for each in trees]
    assert len(trees) > 1
    torch.testing.assert_close(torch.cat(found).log_softmax(1), wanted, atol=1e-4, rtol=0)


def test_a_shared_token_stands_once_and_does_not_drown_the_others():
    some = examples(100)
    [packed] = tree.pack(some, 10_000)
    assert len(packed.ids) == len({each.ids[:end] for each in some for end in range(1, len(each.ids) + 1)})
    weights = layers.token_weights(packed)
    assert weights[0] == 10
    assert weights[[node for node, _ in packed.targets]].min() > weights.min() == 1


def test_the_budget_of_tokens_leaves_shared_prefixes_out():
    cases = [[Example((1,) * 100 + (case,) * 10, [])] for case in range(2, 12)]
    assert [len(within_tokens(cases, tokens)) for tokens in (1, 150, 10_000)] == [1, 5, 10]


@pytest.mark.parametrize("family", ["bloom", "mamba", "hybrid"])
def test_a_model_that_mixes_tokens_otherwise_is_refused(family):
    with pytest.raises(ModelError, match="standard attention"):
        Source(AuditSettings(model=tiny_folder(family)), "nf4")


@pytest.mark.parametrize("precision", ["nf4", "fp4"])
def test_with_nothing_to_learn_the_grid_is_that_of_bitsandbytes(precision, monkeypatch):
    monkeypatch.setattr(gptq, "_SCALE_FACTORS", (1.0,))
    # The blocks of this shape run across rows, and the last is short.
    weight, grid = torch.randn(6, 40, generator=torch.Generator().manual_seed(0)), gptq.Grid(precision, CPU)
    ours = grid.values(*gptq.round_matrices([weight], torch.eye(40), torch.zeros(6, 40), grid))
    theirs = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type=precision))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_columns_are_rounded_as_by_solving_for_the_rest_each_time(monkeypatch):
    monkeypatch.setattr(gptq, "_COLUMNS_AT_ONCE", 5)
    chance, grid = torch.Generator().manual_seed(1), gptq.Grid("nf4", CPU)
    weight, inputs = torch.randn(4, 12, generator=chance) / 3, torch.randn(30, 12, generator=chance).cumsum(1)
    hessian = inputs.T @ inputs
    codes = gptq._round_columns(weight.T, torch.ones(12, 4), torch.linalg.cholesky(hessian), grid).T
    rounded = weight.clone()
    for k in reversed(range(12)):
        free, fixed = slice(k + 1), slice(k + 1, None)
        shift = torch.linalg.solve(hessian[free, free], hessian[free, fixed] @ (weight - rounded)[:, fixed].T)
        rounded[:, k] = grid.levels[((weight[:, k] + shift[k])[:, None] - grid.levels).abs().argmin(1)]
    assert torch.equal(grid.levels[codes.long()], rounded)


def test_a_matrix_makes_up_for_an_error_in_its_inputs():
    chance, grid = torch.Generator().manual_seed(2), gptq.Grid("int8", CPU)
    weight, true = torch.randn(8, 16, generator=chance), torch.randn(200, 16, generator=chance)
    given = 0.8 * true
    [rounded] = gptq.round_matrices([weight], given.T @ given, weight @ (true - given).T @ given, grid)
    wanted = true @ weight.T
    assert (given @ grid.values(rounded).T - wanted).norm() < 0.6 * (given @ weight.T - wanted).norm()


@pytest.mark.parametrize(
    ("family", "precision"), [("qwen2", "nf4"), ("gemma3", "fp4"), ("gpt2", "nf4"), ("llama", "int8")]
)
def test_plain_transformers_loads_the_rounded_weights(family, precision, tmp_path):
    source = Source(AuditSettings(model=tiny_folder(family)), precision)
    source.save_rounded(examples(80), tmp_path / "rounded", progress=False)
    source.save([], tmp_path / "plain")
    rounded, plain = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("rounded", "plain"))
    [size] = {(tmp_path / name / "model.safetensors").stat().st_size for name in ("rounded", "plain")}
    assert size < sum(each.nbytes for each in tiny_model(family).parameters())

    grid, saved = gptq.Grid(precision, CPU), dict(layers.read_layers(tmp_path / "rounded-layers"))
    quantized = {name for name, each in plain.named_modules() if hasattr(each, "source_cls")}
    assert saved.keys() == quantized
    for name, matrix in saved.items():
        weight = rounded.get_submodule(name).weight
        if precision == "int8":
            loaded = weight.data * weight.SCB[:, None] / 127
        else:
            loaded = dequantize_4bit(weight.data, weight.quant_state)
        torch.testing.assert_close(loaded.float().cpu(), grid.values(matrix), atol=1e-3, rtol=0)

    if precision != "int8":  # There the rounding of the activations hides that of the weights.
        unseen = examples(20, seed=1)
        wanted = last_log_probs(tiny_model(family), unseen)
        ours, theirs = ((wanted.exp() * (wanted - last_log_probs(m, unseen))).sum() for m in (rounded, plain))
        assert ours < theirs / 2


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_adapters_loss_has_the_gradient_of_kl_over_the_valid_tokens(recomputes):
    some, wide = examples(4), Target(3, np.array([7, 8, 9], np.int32), np.array([0.7, 0.2, 0.1], np.float32))
    some[0].targets.append(wide)
    plain, packed = tiny_model(device="cpu"), tiny_model(device="cpu", attn_implementation=tree.ATTENTION)
    for ids, targets in some:
        for position, tokens, probabilities in targets:
            ours = plain(torch.tensor([ids])).logits[0, position, tokens.tolist()].log_softmax(0)
            torch.nn.functional.kl_div(ours, torch.tensor(probabilities), reduction="sum").backward()
    if recomputes:
        adapter._recompute_activations(packed)
    adapter._cross_entropy(packed, *tree.pack(some, 1000)).backward()
    for wanted, found in zip(plain.parameters(), packed.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad, atol=1e-3, rtol=1e-3)


def test_a_16_bit_model_is_saved_in_16_bits(tmp_path):
    model = tiny_model(precision="bf16")
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    Source(AuditSettings(model=str(tmp_path)), "nf4").save_rounded(
        examples(5), tmp_path / "out", progress=False
    )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert loaded.dtype == torch.bfloat16
