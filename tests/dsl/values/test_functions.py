"""`@guidance`."""

import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import constrain
from constrain import (
    GrammarError,
    UnsatisfiableError,
    UsageError,
    capture,
    gen,
    guidance,
    models,
    optional,
    regex,
    select,
    user,
)
from tests.dsl.helpers import says


@guidance
def echoed(lm, prefix):
    """Writes a word, then repeats it."""
    lm += prefix + gen("word", stop=" ")
    return lm + "=" + lm["word"].upper()


@guidance(stateless=True)
def expression(lm):
    return lm + select([term(), expression() + "+" + term()])


@guidance(stateless=True, cache=True)
def term(lm):
    return lm + select([regex("[0-9]"), f"({expression()})"])


def test_a_stateful_function_reads_captures_wherever_it_is_added():
    lm = says("[>ab cd")
    assert str(lm + "[" + echoed(">") + "]") == "[>ab=AB]"
    assert str(lm + ("[" + echoed(">") + "]")) == "[>ab=AB]"
    assert str(lm + f"[{echoed(prefix='>')}]") == "[>ab=AB]"
    assert (lm + "[" + capture(echoed(">"), "all"))["all"] == ">ab=AB"


def test_the_decorated_function_looks_like_the_original_without_its_lm():
    assert list(inspect.signature(echoed).parameters) == ["prefix"]
    assert (echoed.__name__, echoed.__doc__) == ("echoed", "Writes a word, then repeats it.")


def test_left_and_mutual_recursion_from_many_threads():
    with ThreadPoolExecutor(8) as pool:
        grammars = list(pool.map(lambda _: expression(), range(16)))
    for grammar in grammars:
        assert grammar.match("1+((2+3))+4")
        assert not grammar.match("1+(2")


def test_recursion_with_arguments():
    @guidance(stateless=True)
    def nested(lm, left, right):
        return lm + left + optional(nested(left, right)) + right

    @guidance(stateless=True)
    def countdown(lm, counter):
        counter["left"] -= 1
        return lm + str(counter["left"]) + (countdown(counter) if counter["left"] else "")

    assert nested("<", ">").match("<<<>>>")
    assert not nested("<", ">").match("<<>")
    assert countdown({"left": 3}).match("210")


def test_methods_predicates_and_the_cache():
    class Form:
        def __init__(self, label):
            self.label = label

        def __hash__(self):
            return hash(self.label)

        @guidance(stateless=lambda options: len(options) > 1, cache=True)
        def field(self, lm, options):
            return lm + self.label + select(options)

    form = Form("a:")
    assert form.field(("x", "y")) is form.field(("x", "y"))
    assert form.field(["x", "y"]).match("a:y")
    form.label = "b:"
    assert form.field(("x", "y")).match("b:y")
    assert isinstance(form.field(["x"]), constrain.Program)
    assert str(models.Mock() + form.field(["x"])) == "b:x"


def test_the_module_is_the_decorator_too():
    @constrain(stateless=True)
    def letter(lm):
        return lm + "a"

    assert str(models.Mock() + letter() + constrain(lambda lm: lm + "b")()) == "ab"


def test_dedent_works_in_closures_and_can_be_turned_off():
    name = "    Ada"

    def letter(lm):
        return lm + f"""\
        Dear {name},        hello.
          Bye{"!"}
        """ + "\n        kept"  # fmt: skip

    assert str(models.Mock() + guidance(letter)()) == "Dear     Ada,        hello.\n  Bye!\n\n        kept"
    assert str(models.Mock() + guidance(dedent=False)(letter)()).startswith("        Dear")


def test_a_function_without_source_is_taken():
    namespace = {}
    exec("def hello(lm): return lm + 'hello'", namespace)
    assert str(models.Mock() + guidance(namespace["hello"])()) == "hello"


def test_mistakes_are_named():
    @guidance
    def forgetful(lm):
        lm += "a"

    @guidance(stateless=True)
    def endless(lm):
        return lm + "a" + endless()

    @guidance(stateless=True)
    def chatty(lm):
        with user():
            return lm

    with pytest.raises(UsageError, match="forgetful must return its lm"):
        models.Mock() + forgetful()
    with pytest.raises(UsageError, match="call it first"):
        models.Mock() + forgetful
    with pytest.raises(UsageError, match="leaves out the lm"):
        echoed(models.Mock(), ">")
    with pytest.raises(GrammarError, match="option 0 of select is stateful"):
        select([echoed(">")])
    with pytest.raises(GrammarError, match="is stateless, but adds"):
        guidance(lambda lm: lm + echoed(">"), stateless=True)()
    with pytest.raises(UnsatisfiableError, match="endless calls itself"):
        endless()
    deeper = guidance(lambda lm, depth: lm + optional(deeper(depth + 1)), stateless=True)
    with pytest.raises(GrammarError, match="arguments never repeat"):
        deeper(0)
    with pytest.raises(UsageError, match="cannot hold roles"):
        chatty()


def test_a_decorated_method_is_an_ordinary_method():
    class Form:
        @guidance(stateless=True, cache=True)
        def field(self, lm, width=1):
            return lm + "a" * width

    form = Form()
    assert str(inspect.signature(form.field)) == "(width=1)"
    assert (form.field, form.field.__self__) == (form.field, form)
    assert form.field(2) is form.field(2)
    alive = weakref.ref(form)
    del form
    gc.collect()
    assert alive() is None
