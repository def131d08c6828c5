import math
import random
import subprocess
import sys

import numpy as np
import pytest

from constrain.backends.base import Feed
from constrain.backends.mock import MockBackend
from constrain.errors import ChatTemplateError, ContextOverflowError, UsageError, VocabularyError

TURN = [{"role": "user", "content": "hi"}]


def feed_of(backend, text):
    tokenizer = backend.tokenizer
    return Feed([*tokenizer.start_ids, *tokenizer.encode(text, special=True, at_start=True)])


@pytest.mark.parametrize("force", [False, True])
def test_it_follows_the_pattern_that_the_context_begins(force):
    backend = MockBackend(["<s>one two<s>", "<s>cat 🦉!<s>"], force)
    feed = feed_of(backend, "c")
    while (token := backend.logits(feed).best()[0]) not in backend.vocabulary.eos_ids:
        feed = feed.then([token])
    assert [backend.vocabulary.tokens[id_] for id_ in feed.ids[2:4]] == [b"at", b" "]
    assert b"".join(backend.vocabulary.tokens[id_] for id_ in feed.ids).decode() == "<s>cat 🦉!"
    assert np.isfinite(backend.logits(feed_of(backend, "x")).numpy()).sum() == (
        1 if force else len(backend.vocabulary)
    )


def test_random_logits_depend_on_the_ids_and_on_the_cuts_only_if_asked():
    whole, cut = Feed([5, 6, 7]), Feed([5, 6, 7], [1, 3])
    plain, noisy = MockBackend(), MockBackend(cut_noise=0.1)
    assert np.array_equal(plain.logits(whole).numpy(), MockBackend().logits(cut).numpy())
    assert not np.array_equal(plain.logits(whole).numpy(), plain.logits(Feed([5, 6, 8])).numpy())
    assert np.std(noisy.logits(whole).numpy() - noisy.logits(cut).numpy()) == pytest.approx(0.14, abs=0.02)


def test_a_script_of_probabilities():
    backend = MockBackend(
        tokens=[" cat", "dog"], script=lambda c: {" cat": 0.6, 1: 0.3} if c.text == "<s>?" else None
    )
    logits = backend.logits(feed_of(backend, "?"))
    assert logits.best() == (0, pytest.approx(math.log(0.6)))
    assert np.exp(logits.log_probs(range(2, len(backend.vocabulary)))).sum() == pytest.approx(0.1)


@pytest.mark.parametrize(("answer", "message"), [({"horse": 1}, "'horse'"), ([0.0, 1.0], "shape")])
def test_a_bad_script(answer, message):
    with pytest.raises(UsageError, match=message):
        MockBackend(script=lambda _: answer).logits(Feed([1]))


def test_the_tokenizer_takes_the_longest_token_and_special_ones_only_when_asked():
    tokens = ["b", "a", "n", "banana", "<", "s", ">", "<s>"]
    tokenizer = MockBackend(tokens=tokens, add_bytes=False, bos=None).tokenizer
    assert tokenizer.start_ids == ()
    assert tokenizer.encode("bananan<s>", special=True, at_start=True) == [3, 2, 7]
    assert tokenizer.encode("<s>", special=False, at_start=True) == [4, 5, 6]
    with pytest.raises(VocabularyError, match="x"):
        tokenizer.encode("x", special=False, at_start=True)


def test_chat_templates():
    rendered = MockBackend().tokenizer.render_chat(TURN, generation_prompt=True)
    assert rendered == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    for template, message in ((None, "no chat template"), ("{{ raise_exception('no users') }}", "no users")):
        with pytest.raises(ChatTemplateError, match=message):
            MockBackend(chat_template=template).tokenizer.render_chat(TURN, generation_prompt=False)


def test_it_counts_work_and_overflows_as_a_real_model_does():
    backend, feed = MockBackend(context_size=5), Feed([1, 2, 3], [2, 3])
    backend.logits(feed)
    backend.logits(feed.then([4]))
    assert (backend.counters.passes, backend.counters.tokens) == (3, 4)
    with pytest.raises(ContextOverflowError):
        backend.logits(feed.then([4, 5, 6]))


def test_it_needs_no_torch():
    program = "import sys, constrain.backends.mock as m; m.MockBackend(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_script_sees_its_feed_whatever_was_evaluated_before():
    seen, rng, feeds = [], random.Random(0), [Feed([1])]
    backend = MockBackend(script=seen.append)
    for _ in range(300):
        feed = rng.choice(feeds[-4:])
        feed = rng.choice([feed, feed, feed.truncated(rng.randrange(len(feed))), feed.shifted(0, 1)])
        feeds.append(feed := feed.then(rng.choices(range(800), k=rng.randint(1, 3))))
        backend.logits(feed)
        assert seen[-1].ids == feed.ids
        assert seen[-1].data == b"".join(backend.vocabulary.tokens[id_] for id_ in feed.ids)
