"""The processor behind vLLM's own loader, request state and batch layout. No model runs."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from constrain import LimitError, Matcher
from tests.tiny_models import VOCABULARY_SIZE, tiny_folder, tiny_tokenizer

vllm_interface = pytest.importorskip("vllm.v1.worker.gpu.sample.logits_processor")

from vllm.exceptions import VLLMValidationError  # noqa: E402
from vllm.sampling_params import SamplingParams  # noqa: E402

NAME = "constrain.integrations.vllm:ConstrainLogitsProcessor"
EOS = [0, 2]


class Runner:
    """The model runner's bookkeeping. Its own buffers are written by GPU kernels, so these are plain ones."""

    def __init__(self, slots=3):
        self.states = SimpleNamespace(
            device=torch.device("cpu"),
            max_num_reqs=slots,
            vocab_size=VOCABULARY_SIZE,
            all_token_ids=SimpleNamespace(gpu=torch.zeros(slots, 128, dtype=torch.int32)),
            prompt_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
            prefill_len=None,
            total_len=None,
        )
        model_config = SimpleNamespace(
            skip_tokenizer_init=False,
            model=tiny_folder(),
            tokenizer=tiny_folder(),
            runner_type="generate",
            tokenizer_mode="auto",
            tokenizer_revision=None,
            trust_remote_code=False,
            try_get_generation_config=lambda: {"eos_token_id": EOS},
        )
        config = SimpleNamespace(model_config=model_config)
        (self.processor,) = vllm_interface.build_custom_logits_processors(config, self.states, False, [NAME])
        self.sequences = {}

    def add(self, slot, prompt, extra_args, output=()):
        self.states.prompt_len.np[slot] = len(prompt)
        self.sequences[slot] = []
        self.commit(slot, [*prompt, *output])
        wanted = self.processor.add_request(slot, SamplingParams(extra_args=extra_args))
        self.processor.apply_staged_writes()
        return wanted

    def commit(self, slot, tokens):
        self.sequences[slot] += tokens
        self.states.all_token_ids.gpu[slot, : len(self.sequences[slot])] = torch.tensor(self.sequences[slot])

    def step(self, drafts):
        """The allowed tokens of each row, by slot. `drafts` gives each slot in the batch its draft tokens."""
        rows = [
            (slot, offset, len(self.sequences[slot]) - 1 + offset, token)
            for slot, draft in drafts.items()
            for offset, token in enumerate([self.sequences[slot][-1], *draft])
        ]
        slots, offsets, positions, tokens = torch.tensor(rows).T
        context = vllm_interface.LogitsContext(
            expanded_idx_mapping=slots.int(),
            idx_mapping=torch.tensor(list(drafts)),
            idx_mapping_np=np.array(list(drafts)),
            expanded_local_pos=offsets.int(),
            input_ids=tokens.int(),
            pos=positions,
            seq_lens_upper_bound_np=np.array([len(self.sequences[s]) + len(d) for s, d in drafts.items()]),
        )
        logits = self.processor.apply(torch.zeros(len(rows), VOCABULARY_SIZE), context)
        return {
            s: [row.isfinite().nonzero().flatten().tolist() for row in logits[slots == s]] for s in drafts
        }


CONSTRAINTS = [
    ({"constrain_regex": "[0-9]{2,5}-(cat|dog)"}, "[0-9]{2,5}-(cat|dog)"),
    ({"constrain_select": ["yes", "no", "<|im_end|>"]}, r"yes|no|<\|im_end\|>"),
    ({"constrain_schema": '{"enum": [["a", "b"], null]}'}, r'\["a", "b"\]|null'),
    ({"constrain_schema": {"type": "boolean"}}, "true|false"),
    ({"constrain_lark": 'start: "(" ("a" | "b")~3 ")"'}, r"\([ab]{3}\)"),
    ({"constrain_gbnf": 'root ::= "x" [0-3] "y"?'}, "x[0-3]y?"),
]


def test_requests_come_go_move_speculate_and_are_preempted():
    runner, rng, live, finished = Runner(), random.Random(0), {}, 0
    while finished < 40:
        for slot in {0, 1, 2} - live.keys():
            live[slot] = (*rng.choice(CONSTRAINTS), [rng.randrange(300) for _ in range(rng.randint(1, 5))])
            assert runner.add(slot, live[slot][2], live[slot][0])
        if rng.random() < 0.2:
            outputs = {slot: runner.sequences[slot][len(live[slot][2]) :] for slot in live}
            live[0], live[1], outputs[0], outputs[1] = live[1], live[0], outputs[1], outputs[0]
            for slot in (0, 1):
                runner.add(slot, live[slot][2], live[slot][0], outputs[slot])
        guesses = tiny_tokenizer().convert_tokens_to_ids(list("01ab-ye"))
        drafts = {slot: rng.choices(guesses, k=rng.randint(0, 3)) for slot in rng.sample(list(live), 2)}
        for slot, rows in runner.step(drafts).items():
            for allowed, draft in zip(rows, [*drafts[slot], None], strict=True):
                token = draft if draft in allowed and rng.random() < 0.7 else rng.choice(allowed)
                runner.commit(slot, [token])
                if token != draft:
                    break
            if token in EOS:
                _, pattern, prompt = live.pop(slot)
                assert re.fullmatch(
                    pattern, tiny_tokenizer().decode(runner.sequences[slot][len(prompt) : -1])
                )
                finished += 1


def test_a_free_request_in_a_recycled_slot_is_left_alone():
    runner = Runner()
    runner.add(0, [5], {"constrain_regex": "a"})
    runner.add(1, [5], {"constrain_regex": "a?"})
    assert not runner.add(0, [5], {"other": 1})
    allowed = runner.step({0: [], 1: []})
    assert allowed == {0: [list(range(VOCABULARY_SIZE))], 1: [[*EOS, *tiny_tokenizer().encode("a")]]}


def test_an_error_ends_only_its_own_request(monkeypatch, caplog):
    runner = Runner()
    runner.add(0, [5], {"constrain_regex": "ab"})
    runner.add(1, [5], {"constrain_regex": "a"})
    (letter,) = tiny_tokenizer().encode("a")
    runner.commit(0, [letter])

    def past_a_limit(self, token):
        raise LimitError("too ambiguous")

    monkeypatch.setattr(Matcher, "accept", past_a_limit)
    assert runner.step({0: [], 1: []}) == {0: [EOS], 1: [[letter]]}
    assert "too ambiguous" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_args": {"constrain_regex": "(a"}}, "regex"),
        ({"extra_args": {"constrain_regex": 7}}, "must be text"),
        ({"extra_args": {"constrain_select": "yes"}}, "list of strings"),
        ({"extra_args": {"constrain_schema": False}}, "no "),
        ({"extra_args": {"constrain_lark": "%import .private.A\nstart: A"}}, "only lark's own"),
        ({"extra_args": {"constrain_json": "{}"}}, "exactly one of"),
        ({"extra_args": {"constrain_regex": "a", "constrain_gbnf": "b"}}, "exactly one of"),
        ({"extra_args": {"constrain_regex": "a"}, "min_tokens": 3}, "min_tokens"),
    ],
)
def test_a_bad_request_is_refused_on_admission(options, message):
    validate = vllm_interface.build_custom_logits_processors_params_validator([NAME])
    validate(SamplingParams(min_tokens=3))
    with pytest.raises(VLLMValidationError, match=f"(?i){message}"):
        validate(SamplingParams(**options))
