"""The back end behind SGLang's own plugin loader, cache, reasoning wrapper and mask stage. No model runs."""

import importlib.util
import json
import random
import sys
from concurrent.futures import Future
from unittest.mock import MagicMock

import pytest
import torch
from transformers import AutoTokenizer

from tests.integrations.engines import EOS, PET, check, declare_plugins, starting
from tests.tiny_models import VOCABULARY_SIZE, tiny_folder, tiny_tokenizer

pytestmark = pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="SGLang is not installed")


@pytest.fixture(scope="module", autouse=True)
def _plugin(tmp_path_factory):
    # SGLang imports torchvision for its image models, and PyPI has none for a CPU build of torch.
    # transformers has to look for it first, and find none.
    from transformers import AutoProcessor  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("torchvision") is None:
            for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
                patch.setitem(
                    sys.modules, name, MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
                )
        from sglang.srt.plugins import load_plugins

        patch.syspath_prepend(declare_plugins(tmp_path_factory.mktemp("plugins")))
        load_plugins()
        yield


def backend(tokenizer=None, **arguments):
    from sglang.srt.constrained.base_grammar_backend import create_grammar_backend
    from sglang.srt.runtime_context import get_context

    with get_context().override_server_args(grammar_backend="constrain", **arguments) as server_args:
        return create_grammar_backend(server_args, tokenizer or tiny_tokenizer(), VOCABULARY_SIZE, set(EOS))


def grammar(backend, kind, source, reasoning=False):
    """As SGLang's grammar manager gets one."""
    value, _ = backend.get_cached_or_future_value((kind, source), reasoning)
    if isinstance(value, Future):
        value = value.result()
        backend.set_cache((kind, source), value.copy())
    return value


def masks(*grammars):
    from sglang.srt.sampling.grammar_mask import build_grammar_mask

    logits = torch.zeros(len(grammars), VOCABULARY_SIZE)
    build_grammar_mask(list(grammars), vocab_size=VOCABULARY_SIZE, device="cpu").apply(logits)
    return [row.isfinite().nonzero().flatten().tolist() for row in logits]


def test_the_command_line_takes_its_name():
    from sglang.srt.arg_groups.choices import GRAMMAR_BACKEND_CHOICES

    assert "constrain" in GRAMMAR_BACKEND_CHOICES


def test_random_picks_in_a_batch_are_valid_through_rollbacks_and_the_cache():
    made, rng = backend(), random.Random(0)
    kinds = [
        ("json", json.dumps(PET), PET),
        ("regex", "[0-9]{2,5}-(cat|dog)", "[0-9]{2,5}-(cat|dog)"),
        ("ebnf", 'root ::= "x" [0-3] "y"?', "x[0-3]y?"),
    ]
    for _ in range(6):
        rows = [(grammar(made, kind, source), []) for kind, source, _ in kinds]
        while not all(each.is_terminated() for each, _ in rows):
            free, *others = masks(None, *(each for each, _ in rows))
            assert free == list(range(VOCABULARY_SIZE))
            for (each, tokens), mask in zip(rows, others, strict=True):
                if not each.is_terminated():
                    tokens.append(rng.choice(mask))
                    each.accept_token(tokens[-1])
                    if rng.random() < 0.2:
                        each.rollback(count := rng.randint(1, min(2, len(tokens))))
                        del tokens[-count:]
        for (_, tokens), (*_, rule) in zip(rows, kinds, strict=True):
            check(rule, tokens[:-1])
    assert rows[0][0].grammar_stats.is_cache_hit


def test_a_wrong_token_or_constraint_is_an_error_in_sglangs_terms():
    from sglang.srt.constrained.base_grammar_backend import InvalidGrammarObject

    made, encode = backend(), tiny_tokenizer().encode
    cat = grammar(made, "regex", "cat")
    assert not cat.try_accept_tokens([*encode("c"), *encode("x")])
    with pytest.raises(ValueError, match="does not allow"):
        cat.accept_token(EOS[0])
    assert masks(cat) == [starting("cat")]
    for kind, source in [("regex", "(a"), ("json", "false"), ("ebnf", "%import .mine.A\nstart: A")]:
        invalid = grammar(made, kind, source)
        assert isinstance(invalid, InvalidGrammarObject)
        assert invalid.error_message != InvalidGrammarObject().error_message


def test_the_servers_settings_for_whitespace_hold():
    def takes(text, **arguments):
        any_json = grammar(backend(**arguments), "json", "$$ANY$$")
        return any_json.try_accept_tokens([*tiny_tokenizer().encode(text), EOS[0]])

    assert [takes(text) for text in ("[1, 2]", "[1,2]")] == [True, False]
    assert takes("[1,2]", constrained_json_disable_any_whitespace=True)
    assert takes("[\n1,\n2]", constrained_json_whitespace_pattern="\n?")


def test_the_constraint_waits_for_the_reasoning_to_end():
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder())
    tokenizer.add_tokens(["<think>", "</think>"])
    made = backend(tokenizer, reasoning_parser="deepseek-r1")
    thinking, direct = (grammar(made, "regex", "yes|no", reasoning) for reasoning in (True, False))
    assert masks(thinking, direct) == [list(range(VOCABULARY_SIZE)), starting("yes", "no")]
    for token in tokenizer.encode("Hm.</think>"):
        thinking.accept_token(token)
    assert masks(thinking) == [starting("yes", "no")]


def test_a_structural_tag_shares_a_batch_with_our_grammars():
    made, tag = backend(), {"type": "structural_tag", "format": {"type": "const_string", "value": "dog"}}
    ours, theirs = grammar(made, "regex", "cat"), grammar(made, "structural_tag", json.dumps(tag))
    assert masks(ours, theirs) == [starting("cat"), starting("dog")]
