"""Scripted models for the tests of the language."""

from html.parser import HTMLParser

from constrain import models


def scripted(table, tokens=(), **options):
    """A model that, after a text that ends in a key of `table`, gives those probabilities; else it ends."""

    def script(context):
        endings = [key for key in table if context.text.endswith(key)]
        return table[max(endings, key=len)] if endings else {"<s>": 0.99}

    return models.Mock(tokens=list(tokens), script=script, **options)


def says(text, **options):
    """A model that writes `text` and then ends."""
    return models.Mock(f"<s>{text}<s>", **options)


def spelled(lm):
    return [lm.engine.vocabulary.tokens[token].decode(errors="replace") for token in lm.compute_token_ids()]


def specials(lm):
    vocabulary = lm.engine.vocabulary
    return [
        vocabulary.tokens[token].decode()
        for token in lm.compute_token_ids()
        if token in vocabulary.special_ids
    ]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.titles, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.titles += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data
