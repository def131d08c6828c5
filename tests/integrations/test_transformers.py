"""The logits processor under transformers' own `generate`, judged by `re` and `jsonschema`."""

import json as standard_json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import regex as partial_re
import torch

from constrain import NumericsError, UsageError, Vocabulary, gen, json, regex, select
from constrain.integrations.transformers import ConstrainLogitsProcessor
from tests.tiny_models import tiny_model, tiny_tokenizer

PATTERN = r"(cat|dog|the)-[0-9]{2,4}( [a-f]{1,3})?\."
PROMPTS = ["The cat", "Question: what is entry 021? Answer:", "yes or no"]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def generate(model, processor, prompts, **options):
    inputs = tiny_tokenizer()(prompts)["input_ids"] if isinstance(prompts[0], str) else prompts
    width = max(map(len, inputs))
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in inputs], device=model.device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in inputs], device=model.device)
    options = {"max_new_tokens": 40, "do_sample": False} | options
    output = model.generate(tokens, attention_mask=mask, logits_processor=[processor], **options)
    return output[:, width:].tolist()


def texts(rows):
    return tiny_tokenizer().batch_decode(rows, skip_special_tokens=True)


def processor_for(pattern=PATTERN):
    return ConstrainLogitsProcessor(regex(pattern), tiny_tokenizer())


def brute_force(prompt_length):
    """The same mask from a regex engine's partial matches, with no state at all."""
    tokenizer = tiny_tokenizer()
    spellings = {id_: tokenizer.decode([id_]) for id_ in range(3, len(tokenizer))}
    pattern = partial_re.compile(PATTERN)

    def process(input_ids, scores):
        result = torch.full_like(scores, -math.inf)
        for index, row in enumerate(input_ids[:, prompt_length:].tolist()):
            text = tokenizer.decode(row)
            allowed = [id_ for id_, more in spellings.items() if pattern.fullmatch(text + more, partial=True)]
            allowed += [0, 2] if pattern.fullmatch(text) or not allowed else []
            result[index, allowed] = scores[index, allowed]
        return result

    return process


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 2.0, "top_k": 3, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "do_sample": True},
    ],
    ids=["greedy", "sampling", "beams", "sampled beams"],
)
def test_it_equals_a_brute_force_mask(model, options):
    width = max(map(len, tiny_tokenizer()(PROMPTS)["input_ids"]))
    results = []
    for processor in (processor_for(), brute_force(width)):
        torch.manual_seed(0)
        results.append(generate(model, processor, PROMPTS, **options))
    assert results[0] == results[1]
    assert all(re.fullmatch(PATTERN, text) for text in texts(results[0]))


@pytest.mark.parametrize("draft", ["assistant", "lookup"])
def test_drafts_that_are_taken_back_change_nothing(model, draft):
    options = {"prompt_lookup_num_tokens": 4}
    if draft == "assistant":
        options = {"assistant_model": tiny_model("qwen2")}
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0.0
    prompt = ["cat-12 the-3456 ab. dog-99. cat-70 f."]
    assert generate(model, processor_for(), prompt, **options) == generate(model, processor_for(), prompt)


def test_a_second_call_starts_afresh_whatever_its_prompt(model):
    processor, prompt = processor_for(), tiny_tokenizer().encode("The cat")
    (output,) = generate(model, processor, [prompt])
    for length in (0, 1, len(output) - 1, len(output)):
        generate(model, processor, [prompt], max_new_tokens=max(length, 1))
        longer = [prompt + output[:length]]
        assert generate(model, processor, longer) == generate(model, processor_for(), longer)


def test_each_prompt_can_have_its_own_grammar(model):
    schema = {"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 3}
    processor = ConstrainLogitsProcessor([select(["yes", "no"]), json(schema=schema)], tiny_tokenizer())
    found = texts(generate(model, processor, ["same", "same"], num_beams=2, num_return_sequences=2))
    assert set(found[:2]) <= {"yes", "no"}
    for text in found[2:]:
        jsonschema.validate(standard_json.loads(text), schema)
    with pytest.raises(UsageError, match="2 grammars do not fit a batch of 3"):
        generate(model, processor, PROMPTS)


def test_threads_share_a_processor(model):
    processor = processor_for()
    expected = [generate(model, processor, [prompt]) for prompt in PROMPTS]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: generate(model, processor, [prompt]), PROMPTS)) == expected


def test_the_eos_that_generate_stops_at_is_allowed(model):
    (row,) = generate(model, processor_for("ab"), ["x"], eos_token_id=1, suppress_tokens=[0])
    assert (texts([row]), row[-1]) == (["ab"], 1)


def test_settings_that_forbid_every_valid_token_raise(model):
    with pytest.raises(NumericsError, match="min_new_tokens"):
        generate(model, processor_for("ab"), ["x"], min_new_tokens=10)


def test_a_loop_of_ones_own_can_reorder_rows_and_start_again():
    processor = ConstrainLogitsProcessor(regex("ab|ba"), Vocabulary([b"a", b"b", b"<eos>"], eos_ids=[2]))

    def allowed(rows):
        scores = torch.zeros(len(rows), 40)
        result = processor(torch.tensor(rows), scores)
        assert not scores.any()
        return [row.isfinite().nonzero().flatten().tolist() for row in result]

    assert allowed([[1], [1]]) == [[0, 1], [0, 1]]
    assert allowed([[1, 0], [1, 1]]) == [[1], [0]]
    assert allowed([[1, 1, 0], [1, 0, 1]]) == [[2], [2]]
    assert allowed([[1, 1], [1, 1]]) == [[0], [0]]
    assert allowed([[0, 0], [0, 1]]) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        (json(max_tokens=9), "max_tokens"),
        (gen(regex="a+", temperature=1.0), "temperature"),
        (gen(stop="."), "stop"),
        (select(["a", "b"], method="likelihood"), "likelihood"),
        (regex("a|b", method="likelihood"), "likelihood"),
        (regex("a|b", particles=2), "particles"),
        ("[0-9]+", "not str"),
        ([], "empty"),
    ],
)
def test_what_a_mask_cannot_honour_is_refused(grammar, message):
    with pytest.raises(UsageError, match=message):
        ConstrainLogitsProcessor(grammar, tiny_tokenizer())
