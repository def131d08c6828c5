"""Sequential Monte Carlo: samples that approach the model's own distribution, given the grammar.

A particle draws its next token under the mask, and its weight is multiplied by the probability that the mask
let through. Once few particles hold most of the weight, all are drawn again by weight. The mean weight is
an unbiased estimate of the probability that the model, left free, writes a valid text.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from constrain.backends.base import Logits
from constrain.decoding.loop.sampling import Indices, Values, uniform
from constrain.decoding.records import Path
from constrain.decoding.scheduler import Job
from constrain.decoding.search.grammar_tree import GrammarTree
from constrain.decoding.search.tree import ROOT, Branch, add_to, log_sum


def sample(tree: GrammarTree, count: int, number: float) -> Job[tuple[dict[bytes, float], list[bytes]]]:
    """An estimate of each answer's log-probability, and one answer drawn by those, if there is any.

    All draws are a function of `number`. A particle is a branch that holds its log weight.
    """
    next_number = (uniform(int(number * 2**53), index, 0) for index in itertools.count()).__next__
    particles = [ROOT] * count
    while any(each.path is not None for each in particles):
        at: defaultdict[Path | None, list[Branch]] = defaultdict(list)
        for particle in _resampled(particles, next_number()):
            at[particle.path].append(particle)
        nodes = {path for path in at if path is not None}
        paths = sorted(nodes.union(*map(tree.drafts, nodes)))
        # Parents come first, so a particle that follows a draft makes several steps in one pass.
        for path, logits in zip(paths, (yield from tree.evaluate(paths)) if paths else (), strict=True):
            for particle in _extended(tree, path, logits, at.pop(path), next_number()) if path in at else ():
                at[particle.path].append(particle)
        particles = [particle for group in at.values() for particle in group]
    totals: dict[bytes, float] = {}
    for particle in particles:
        if particle.log_prob > -math.inf:
            add_to(totals, particle.text, particle.log_prob - math.log(count))
    if not totals:
        return {}, []
    [drawn] = _systematic_draws(np.array(list(totals.values())), 1, next_number())
    return totals, [list(totals)[drawn]]


def _extended(
    tree: GrammarTree, path: Path, logits: Logits, particles: Sequence[Branch], number: float
) -> list[Branch]:
    """The particles at one node, a token later."""
    tokens, endings = tree.successors(path, logits)
    texts, values = list(endings), np.concatenate([tokens, list(endings.values())])
    if (valid_mass := log_sum(values)) == -math.inf:
        return [Branch(-math.inf, b"", None)] * len(particles)
    draws = _systematic_draws(values, len(particles), number).tolist()
    branches = {
        draw: tree.follow(path, draw, valid_mass)
        if draw < len(tokens)
        else Branch(valid_mass, texts[draw - len(tokens)], None)
        for draw in set(draws)
    }
    return [
        branches[draw]._replace(log_prob=particle.log_prob + branches[draw].log_prob)
        for particle, draw in zip(particles, draws, strict=True)
    ]


def _resampled(particles: list[Branch], number: float) -> list[Branch]:
    weights, count = np.array([each.log_prob for each in particles]), len(particles)
    total = log_sum(weights)
    effective_size = math.exp(2 * total - log_sum(2 * weights))
    if effective_size >= count / 2:
        return particles
    mean = total - math.log(count)
    return [particles[index]._replace(log_prob=mean) for index in _systematic_draws(weights, count, number)]


def _systematic_draws(log_weights: Values, count: int, number: float) -> Indices:
    """`count` indexes by weight, from evenly spaced numbers. Each alone is a fair draw."""
    possible = np.flatnonzero(log_weights > -np.inf)
    totals = np.cumsum(np.exp(log_weights[possible] - log_weights.max()))
    numbers = (number + np.arange(count) / count) % 1
    # The last share runs on to infinity, in case a number is rounded up to the total.
    drawn: Indices = possible[np.searchsorted(totals[:-1], numbers * totals[-1], side="right")]
    return drawn
