"""What a repair costs elsewhere: KL from the reference on text that has nothing to do with any task."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing

from constrain.audit.records import AuditSettings
from constrain.audit.run.precisions import load, load_runtime
from constrain.audit.run.progress import progress_bar
from constrain.verify.scorer import LogProbs, log_probs
from constrain.verify.topk import TopKLogProbs

PASSAGES = (
    "A glacier moves because ice under great weight behaves like a very slow liquid. Snow that falls near"
    " the summit is pressed into ice over many winters, and creeps down the valley until it reaches air "
    "warm enough to melt it. The stones that it carries are left behind in long ridges.",
    "By the time Marta reached the harbour, the last boat had gone. She sat down on a coil of rope and "
    'took off her shoes. "You could have waited," she said to nobody, and an old man who was mending a '
    "net looked up and asked whether she had eaten.",
    "Soak the beans overnight, then drain them and cover them with fresh water. Simmer for an hour with "
    "an onion and two bay leaves. Add the salt near the end, and keep a cup of the cooking water to thin "
    "the soup.",
    "def median(values):\n"
    "    ordered = sorted(values)\n"
    "    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n"
    "        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "Before printing spread through Europe in the fifteenth century, every book was copied by hand. A "
    "single volume could take a year, so libraries were small and most of them belonged to monasteries or"
    " to princes. Within fifty years, presses were at work in more than two hundred towns.",
    "Suppose that there were only finitely many primes. Multiply them all and add one. The result leaves "
    "a remainder of 1 when it is divided by any of them, so it has a prime factor that is not on the "
    "list.",
    "The council voted on Tuesday to close the old bridge to cars for eighteen months. Shop owners on the"
    " east bank said that they had not been consulted, and warned that several businesses might not "
    "survive the work.",
)
"""A model wrote them for this purpose."""


def unrelated_kl(
    settings: AuditSettings, reference: str, names: Sequence[str], *, progress: bool = False
) -> list[float]:
    """For each model, the mean over the tokens. One model is loaded at a time."""
    means = []
    with progress_bar("unrelated text", 0, len(names), shown=progress, unit="models") as advance:
        theirs = [TopKLogProbs.of(row) for row in _predictions(settings, reference)]
        for name in names:
            pairs = zip(theirs, _predictions(settings, name), strict=True)
            means.append(statistics.fmean(head.divergence(row) for head, row in pairs))
            advance()
    return means


def _predictions(settings: AuditSettings, name: str) -> Iterator[LogProbs]:
    with closing(load_runtime(settings, name) or load(settings, name)) as backend:
        for passage in PASSAGES:
            tokenizer = backend.tokenizer
            ids = [*tokenizer.start_ids, *tokenizer.encode(passage, special=False, at_start=True)]
            yield from map(log_probs, backend.stream().feed_each(ids[: backend.context_size]))
