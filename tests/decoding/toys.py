"""Toy models and short ways to build grammars."""

from constrain.backends.mock import MockBackend
from constrain.decoding import Context, Run, Sampling, Scheduler, Settings, gen_node, generate, select_node
from constrain.grammar.nodes import Capture, Literal, Marked, Options, Sequence
from constrain.grammar.regex import read_regex


def scripted(tokens, table, **options):
    """A model that follows the entry of `table` with the longest key that its text ends in; else it ends.

    An entry is a token, or the probabilities of some.
    """

    def script(context):
        keys = [
            key for key in table if context.data.endswith(key if isinstance(key, bytes) else key.encode())
        ]
        entry = table[max(keys, key=len)] if keys else "</s>"
        return entry if isinstance(entry, dict) else {entry: 0.9}

    return MockBackend(tokens=tokens, script=script, eos="</s>", **options)


def reciting(*tokens, prompt=">", **options):
    """A model that writes these tokens after the prompt, and then ends."""
    spelled = [token if isinstance(token, bytes) else token.encode() for token in tokens]
    table = {prompt.encode() + b"".join(spelled[:index]): token for index, token in enumerate(spelled)}
    return scripted(list(dict.fromkeys(spelled)), table, **options)


def gen(name=None, regex=None, stop=None, steer=False, **options):
    stops = [stop] if isinstance(stop, str) else stop
    return gen_node(
        None if regex is None else read_regex(regex),
        stop=Options(tuple(each.encode() for each in stops)) if isinstance(stops, list) else stops,
        allowed_text=read_regex(regex) if steer else None,
        capture=name and Capture(name),
        **options,
    )


def select(options, name=None, **arguments):
    node = select_node([each.encode() if isinstance(each, str) else each for each in options], **arguments)
    return Marked(node, Capture(name)) if name else node


def join(*parts):
    return Sequence(tuple(Literal(part.encode()) if isinstance(part, str) else part for part in parts))


def settings(heal=True, jump_forward=True, **sampling):
    return Settings(heal, jump_forward, Sampling(**sampling))


def run(backend, grammar, prompt=">", **options):
    return generate(Context(backend).append(prompt, special=True), grammar, settings(**options))


def generate_many(runs, batch_size=16):
    """Each run's index and its result or error, from one batch."""

    def job(arguments):
        return (yield from Run(*arguments, batched=True).until_text_is_known())

    runs = list(runs)
    finished = Scheduler(runs[0][0].backend, batch_size).run(map(job, runs))
    return [(index, task.error or task.result()) for index, task in finished]


def captures(result):
    return {span.label.name: span.text for span in result.spans if isinstance(span.label, Capture)}


def span_of(result, kind):
    return next(span for span in result.spans if isinstance(span.label, kind))


def spelled(context):
    """The context's tokens as texts, without the BOS."""
    tokens = context.backend.vocabulary.tokens
    return [
        tokens[token].decode(errors="replace") for token in context.finished().ids if tokens[token] != b"<s>"
    ]
