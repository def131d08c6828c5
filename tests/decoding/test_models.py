"""The loop on real transformers models, against plain `generate` and `apply_chat_template`."""

import pytest
import torch

from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Select, Settings, generate, score_options
from tests.backends.transformers.test_tokenizers import toy_sentencepiece, wrapped
from tests.decoding.toys import gen, generate_many, join, run, select, settings, span_of, spelled
from tests.tiny_models import tiny_backend

MESSAGES = [
    {"role": "system", "content": "Answer with one word."},
    {"role": "user", "content": "What is the capital of France?"},
]


def plain_generate(backend, ids, count):
    with torch.inference_mode():
        output = backend.model.generate(
            torch.tensor([ids]),
            do_sample=False,
            max_new_tokens=count,
            output_logits=True,
            return_dict_in_generate=True,
        )
    new = output.sequences[0, len(ids) :].tolist()
    return new, [float(row[0].log_softmax(-1)[token]) for row, token in zip(output.logits, new, strict=True)]


@pytest.mark.model
def test_free_generation_is_plain_generate(smollm):
    prompt = "Three colours: red,"
    ids, log_probs = plain_generate(smollm, smollm.hf_tokenizer(prompt).input_ids, 6)
    result = generate(Context(smollm).append(prompt), gen(max_tokens=6), settings(heal=False))
    assert [token.id for token in result.tokens()] == ids
    assert result.spans[0].log_prob() == pytest.approx(sum(log_probs), abs=1e-3)


@pytest.mark.model
def test_a_trailing_space_is_healed(smollm):
    context = Context(smollm).append("The capital of France is ")
    result = generate(context, select(["Paris", "Rome"]), settings())
    assert result.context.finished().ids == tuple(
        smollm.hf_tokenizer("The capital of France is Paris").input_ids
    )
    assert span_of(result, Select).option_scores().probabilities[0] > 0.9


@pytest.mark.model
def test_chat_has_the_ids_of_the_template_and_scores_of_a_plain_pass(smollm):
    ids = smollm.hf_tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    context = Context(smollm)
    for message in MESSAGES:
        context = context.open_role(message["role"]).append(message["content"]).close_role()
    context = context.open_role("assistant")
    assert list(context.ids) == list(Context(smollm).chat(MESSAGES).ids) == ids

    options = ["The capital of France", "The capital of Italy"]
    scores = score_options(context, [each.encode() for each in options], settings(heal=False))
    for option, score in zip(options, scores.log_probs, strict=True):
        tail = smollm.hf_tokenizer(option).input_ids
        with torch.inference_mode():
            rows = smollm.model(torch.tensor([ids + tail[:-1]])).logits[0, -len(tail) :].log_softmax(-1)
        assert score == pytest.approx(float(rows[range(len(tail)), tail].sum()), abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_select_equals_free_generation_bit_for_bit(precision):
    backend = tiny_backend("llama", precision)
    for prompt in ["the cat sat on th", "one two ", "a" * 70]:
        context = Context(backend).append(prompt)
        free = generate(context, gen(regex="[ -~]{5}"), settings())
        backend.clear_cache()
        again = generate(context, select([free.text, free.text[:4] + "\n"]), settings())
        picked = [token for token in free.tokens() if not token.forced]
        assert [token[:3] for token in again.tokens()] == [token[:3] for token in picked]


@pytest.mark.parametrize("style", ["Prepend", "Metaspace"])
def test_a_sentencepiece_fragment_gains_no_space(style):
    tokenizer, vocabulary = wrapped(toy_sentencepiece(style))
    model = MockBackend(tokens=vocabulary.tokens, special_tokens=["<unk>"], eos="</s>", chat_template=None)
    model.tokenizer = tokenizer
    assert "".join(spelled(run(model, select(["flower"]), "sun").context.append("s"))) == " sunflowers"


FORM = join(
    gen(regex="[a-z]{3}"), ' and then: "', gen(regex="[a-z]+", max_tokens=3), '" or ', select(["yes", "no"])
)


def test_under_exact_neither_batches_nor_jump_forward_change_a_bit():
    backend = tiny_backend("llama", "int8", exact=True)
    contexts = [Context(backend).append("the cat " * length + "s") for length in range(1, 6)]
    for grammar in (FORM, select(["at", "at on", "un"], method="likelihood")):
        batched = dict(generate_many([(context, grammar, settings()) for context in contexts], batch_size=3))
        for index, context in enumerate(contexts):
            backend.clear_cache()
            assert (
                batched[index].tokens() == generate(context, grammar, settings(jump_forward=False)).tokens()
            )


@pytest.mark.parametrize("policy", ["recompute", "shift"])
def test_overflow_is_repeatable(policy):
    backend = tiny_backend("llama", "fp32", context_size=16)
    job = (
        Context(backend).append("the cat sat"),
        gen(regex="[0-9]{30}"),
        Settings(on_overflow=policy, keep_head=2),
    )
    warm = generate(*job).tokens(), generate(*job).tokens()
    backend.clear_cache()
    assert warm[0] == warm[1] == generate(*job).tokens()
