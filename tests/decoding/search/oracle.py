"""The probability of every valid text, from all that a toy model could write. See docs/search.md."""

import random
from collections import Counter

import numpy as np

from constrain import models
from constrain.backends.base import Feed


def toy_model(seed, **options):
    """A model with a few random tokens over `a`, `b` and `.`, and random logits."""
    rng = random.Random(seed)
    longer = ["".join(rng.choices("ab.", k=length)) for length in (2, 2, 2, 3)]
    tokens = list(dict.fromkeys(["a", "b", ".", *longer]))
    return models.Mock(tokens=tokens, add_bytes=False, chat_template=None, **options)


def enumerated(lm, prompt, texts, *, heal, max_tokens=None):
    """`texts` is the whole language. With `heal`, the model writes the prompt too, and that is then given."""
    model = lm.engine
    tokens = [token.decode() for token in model.vocabulary.tokens]
    own = tuple(model.tokenizer.encode(prompt, special=False, at_start=False))
    totals, given = Counter(), 0.0

    def next_tokens(ids):
        weights = np.exp(model.evaluate(Feed(model.tokenizer.start_ids + ids)).numpy().astype(float))
        return enumerate(weights / weights.sum())

    def take(ids, text, token, new, probability, count):
        """`token`, which adds `new`, follows `text`."""
        new = None if token in model.vocabulary.special_ids else new
        if new is not None and any(each.startswith(text + new) for each in texts):
            text += new
            if count + 1 != max_tokens and any(each != text and each.startswith(text) for each in texts):
                for after, more in next_tokens((*ids, token)):
                    take((*ids, token), text, after, tokens[after], probability * more, count + 1)
                return
            ends = [text]
        else:
            cuts = [cut for cut in range(1, len(new or "")) if not new[cut - 1 : cut + 1].isalnum()]
            ends = [text, *(text + new[:cut] for cut in cuts)]
        if valid := [end for end in ends if end in texts]:
            totals[valid[-1]] += probability

    reached = 1.0
    for kept in range(0 if heal else len(own), len(own) + 1):
        rest, before = "".join(tokens[token] for token in own[kept:]), reached
        for token, probability in next_tokens(own[:kept]):
            if tokens[token].startswith(rest) and tokens[token] != rest:
                given += before * probability
                take(own[:kept], "", token, tokens[token][len(rest) :], before * probability, 0)
            elif token == own[kept]:
                reached = before * probability
    return {text: total / given for text, total in totals.items()}


def random_language(seed):
    rng = random.Random(seed)
    texts = {"".join(rng.choices("ab.", k=rng.randint(0, 5))) for _ in range(6)}
    return sorted(texts), "".join(rng.choices("ab.", k=rng.randint(1, 2)))
