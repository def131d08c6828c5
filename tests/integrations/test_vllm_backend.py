"""The back end behind vLLM's own plugin loader, requests, validation and manager. No model runs."""

import json
import random
import shutil
import sys
from types import SimpleNamespace

import pytest

from constrain import LimitError, Matcher, MissingDependencyError, Vocabulary, regex
from constrain.integrations import constraints, masking, vllm_plugin
from tests.backends.transformers.test_tokenizers import packaged_file
from tests.integrations.engines import EOS, PET, allowed, check, declare_plugins, starting
from tests.tiny_models import VOCABULARY_SIZE, tiny_folder, tiny_tokenizer


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    vllm = pytest.importorskip("vllm")
    from vllm.plugins import load_plugins_by_group

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(declare_plugins(tmp_path_factory.mktemp("plugins")))
        patch.setenv("CONSTRAIN_VLLM", "1")
        load_plugins_by_group("vllm.general_plugins")["constrain"]()
    return vllm


class Engine:
    """vLLM's manager, driven as its scheduler drives it. Only the configuration is a stand-in."""

    def __init__(self, folder=None, mode="auto", size=VOCABULARY_SIZE, **options):
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.structured_output import StructuredOutputManager

        folder = str(folder or tiny_folder())
        model_config = SimpleNamespace(
            skip_tokenizer_init=False,
            model=folder,
            tokenizer=folder,
            runner_type="generate",
            tokenizer_mode=mode,
            tokenizer_revision=None,
            trust_remote_code=False,
            is_diffusion=False,
            max_logprobs=20,
            max_model_len=512,
            get_vocab_size=lambda: size,
            try_get_generation_config=lambda: {"eos_token_id": EOS} if mode == "auto" else {},
        )
        self.config = SimpleNamespace(
            model_config=model_config,
            structured_outputs_config=StructuredOutputsConfig(**options),
            parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
            scheduler_config=SimpleNamespace(max_num_seqs=8),
            speculative_config=None,
            num_speculative_tokens=3,
            num_spec_tokens_for_verification=3,
        )
        self.manager = StructuredOutputManager(self.config)

    def admit(self, **body):
        """The sampling parameters of a request to the chat API."""
        params = chat_request(**body).to_sampling_params(100, {})
        config = self.config
        params.verify(config.model_config, None, config.structured_outputs_config, self.manager.tokenizer)
        return params

    def start(self, prompt=(5,), **body):
        from vllm.v1.request import Request

        request = Request("id", list(prompt), self.admit(**body), None)
        self.manager.grammar_init(request)
        request.structured_output_request._grammar.exception()
        return request

    def masks(self, request, drafts=()):
        """The allowed tokens before each draft token, and after the last."""
        rows = self.manager.grammar_bitmask({"id": request}, ["id"], {"id": list(drafts)})
        return [allowed(row) for row in rows[: len(drafts) + 1]]

    def commit(self, request, tokens):
        request.append_output_token_ids(tokens)
        return self.manager.accept_tokens(request, tokens)


def chat_request(**body):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(model="m", messages=[{"role": "user", "content": "Hi"}], **body)


def test_the_plugin_does_nothing_unless_asked_and_refuses_an_unknown_release(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.99.0"))
    monkeypatch.delenv("CONSTRAIN_VLLM", raising=False)
    vllm_plugin.register()
    monkeypatch.setenv("CONSTRAIN_VLLM", "1")
    with pytest.raises(MissingDependencyError, match=r"this is 0\.99\.0"):
        vllm_plugin.register()


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}}, PET),
        ({"structured_outputs": {"choice": ["yes", "<|im_end|>"]}}, r"yes|<\|im_end\|>"),
        ({"structured_outputs": {"regex": "[0-9]{2,5}-(cat|dog)"}}, "[0-9]{2,5}-(cat|dog)"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-3] "y"?'}}, "x[0-3]y?"),
        ({"structured_outputs": {"grammar": 'start: "(" ("a" | "b")~3 ")"'}}, r"\([ab]{3}\)"),
        ({"vllm_xargs": {"constrain_schema": json.dumps(PET)}}, PET),
        ({"vllm_xargs": {"constrain_select": ["yes", "no"]}}, "yes|no"),
    ],
)
def test_random_picks_with_drafts_are_valid(vllm, body, rule):
    engine, rng = Engine(), random.Random(0)
    guesses = [*tiny_tokenizer().convert_tokens_to_ids(list('01ab-yex"')), *EOS]
    for _ in range(8):
        request = engine.start(**body)
        grammar = request.structured_output_request.grammar
        assert type(grammar).__name__ == "ConstrainGrammar"
        while not grammar.is_terminated():
            drafts = grammar.validate_tokens(rng.choices(guesses, k=3))
            masks = engine.masks(request, drafts)
            assert all(draft in mask for draft, mask in zip(drafts, masks, strict=False))
            kept = drafts[: rng.randint(0, len(drafts))]
            last = [] if set(kept) & set(EOS) else [rng.choice(masks[len(kept)])]
            assert engine.commit(request, kept + last)
        check(rule, list(request.output_token_ids)[:-1])


def test_json_object_and_compact_json(vllm):
    engine = Engine(backend="xgrammar", disable_any_whitespace=True)
    request = engine.start(response_format={"type": "json_object"})
    assert not engine.manager.accept_tokens(request, tiny_tokenizer().encode('{"a": 1}'))
    assert engine.commit(request, [*tiny_tokenizer().encode('{"a":1}'), EOS[1]])


def test_a_stop_token_waits_until_the_text_may_end(vllm):
    engine, [a], [b] = Engine(), *map(tiny_tokenizer().encode, "ab")
    request = engine.start(structured_outputs={"regex": "[ab]"}, stop_token_ids=[b])
    assert engine.masks(request, [a]) == [[a], sorted([*EOS, b])]


def test_stop_tokens_that_leave_no_way_on_fail_only_their_request():
    vocabulary, [b] = Vocabulary.from_tokenizer(tiny_tokenizer()), tiny_tokenizer().encode("b")
    matcher, mask = masking.RequestMatcher(Matcher(vocabulary, regex("b")), [b, 10**9]), vocabulary.new_mask()
    matcher.fill_mask(mask)
    assert allowed(mask) == [*vocabulary.eos_ids, b]
    assert not matcher.accept(b)


def test_the_constraint_waits_for_the_reasoning_to_end(vllm, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_folder())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(f"{tiny_folder()}/config.json", tmp_path)
    engine = Engine(tmp_path, reasoning_parser="deepseek_r1")
    request = engine.start(tokenizer.encode("<think>"), vllm_xargs={"constrain_select": ["yes", "no"]})
    assert engine.masks(request) == [list(range(VOCABULARY_SIZE))]
    assert engine.commit(request, tokenizer.encode("Hm.</think>"))
    assert engine.masks(request) == [starting("yes", "no")]


@pytest.mark.parametrize("name", ["tekken_240718.json", "mistral_instruct_tokenizer_240323.model.v3"])
def test_vllms_own_tokenizer_for_mistral_is_read(vllm, tmp_path, name):
    source = packaged_file("mistral_common", f"data/{name}")
    if name.startswith("tekken"):
        tekken = json.loads(source.read_bytes())
        tekken["vocab"], tekken["config"]["default_vocab_size"] = tekken["vocab"][:2000], 3000
        (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    else:
        shutil.copy(source, tmp_path / "tokenizer.model.v3")
    engine = Engine(tmp_path, "mistral", 3000 if name.startswith("tekken") else 32768)
    tokenizer = engine.manager.tokenizer
    assert type(tokenizer).__name__ == "MistralTokenizer"
    request = engine.start(structured_outputs={"regex": " ?naïve 🦉"})
    assert engine.commit(request, tokenizer.encode("naïve 🦉", add_special_tokens=False))
    assert engine.masks(request) == [[tokenizer.eos_token_id]]


def test_nothing_is_compiled_on_admission_and_a_bad_constraint_fails_only_its_request(vllm, monkeypatch):
    engine = Engine()
    with monkeypatch.context() as patch:
        patch.delattr(constraints.Constraint, "read")
        params = engine.admit(vllm_xargs={"constrain_regex": "(a", "other": 1})
    assert (params.structured_outputs.regex, params.extra_args) == ("(a", {"other": 1})
    error = engine.start(structured_outputs={"regex": "(a"}).structured_output_request.grammar
    assert isinstance(error, vllm.exceptions.VLLMValidationError)
    assert "regex" in str(error)
    assert engine.masks(engine.start(structured_outputs={"regex": "cat"})) == [starting("cat")]


def test_what_would_drop_a_constraint_is_refused(vllm):
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    for body in ({"vllm_xargs": {"constrain_regex": "a"}}, {"response_format": {"type": "json_object"}}):
        for request in (chat_request(**body), CompletionRequest(model="m", prompt="Hi", **body)):
            with pytest.raises(vllm.exceptions.VLLMValidationError, match="beam search"):
                request.to_beam_search_params(5, {})
    assert chat_request().to_beam_search_params(5, {}).max_tokens == 5
    with pytest.raises(vllm.exceptions.VLLMValidationError, match="whitespace_pattern"):
        Engine().admit(structured_outputs={"json": PET, "whitespace_pattern": " ?"})
    with pytest.raises(vllm.exceptions.VLLMValidationError, match="disable_additional_properties"):
        Engine(backend="guidance", disable_additional_properties=True).admit(structured_outputs={"json": PET})


def test_a_structural_tag_is_left_to_vllm(vllm):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
    params = Engine().admit(structured_outputs={"structural_tag": json.dumps(tag)})
    assert params.structured_outputs._backend == "xgrammar"


def test_a_failure_in_mid_text_becomes_an_error_of_the_request(vllm, monkeypatch, caplog):
    def past_a_limit(self, out):
        raise LimitError("too ambiguous")

    engine = Engine()
    request = engine.start(structured_outputs={"regex": "a*"})
    monkeypatch.setattr(Matcher, "fill_mask", past_a_limit)
    with caplog.at_level("ERROR", masking.__name__):
        assert engine.masks(request) == [EOS]
    assert not engine.commit(request, EOS[:1])
    assert "too ambiguous" in caplog.text
