"""Programs in guidance's language. `bench.compatibility` runs them as they are, and on constrain.

Each takes an `lm` and returns what it made, as JSON data.
"""

from typing import Literal

import guidance
from guidance import (
    assistant,
    at_most_n_repeats,
    block,
    capture,
    exactly_n_repeats,
    gbnf_to_lark,
    gen,
    json,
    lark,
    models,
    one_or_more,
    optional,
    regex,
    select,
    sequence,
    special_token,
    string,
    substring,
    system,
    token_limit,
    user,
    with_temperature,
    zero_or_more,
)
from pydantic import BaseModel


def load(model, tokenizer):
    return models.Transformers(model, tokenizer, echo=False)


def free_text(lm):
    return (lm + "The capital of France is" + gen("x", max_tokens=5))["x"]


def stop_strings(lm):
    lm += "One, two, three," + gen("x", stop=[",", "."], save_stop_text=True, max_tokens=8)
    return lm["x"], lm["x_stop_text"]


def stop_regex_and_suffix(lm):
    lm += "A B C" + gen("x", stop_regex=" [F-H]", max_tokens=8)
    lm += '\nShe said "Good' + gen("y", suffix='"', max_tokens=8)
    return str(lm)


def regexes(lm):
    lm += (
        "7 + 5 = " + gen("sum", regex="[0-9]+") + "\nThe Moon landing was in " + regex(r"\d{4}", name="year")
    )
    return lm["sum"], lm["year"]


def select_strings(lm):
    return (lm + "The sky on a clear day is" + select([" green", " blue", " red"], name="x"))["x"]


def select_numbers_and_grammars(lm):
    lm += "A spider has " + select([2, 6, 8], name="legs") + " legs. A week has "
    lm += select([regex("[0-9]") + " days", "no days"], name="week")
    return lm["legs"], lm["week"]


def f_string(lm):
    return str(lm + f"Paris is in {gen('a', regex='[A-Z][a-z]+')}. Rome is in {select(['Spain', 'Italy'])}.")


def list_append(lm):
    lm += "Three colours:\n"
    for number in (1, 2, 3):
        lm += f"{number}." + gen("colours", regex=" [A-Z][a-z]+", list_append=True) + "\n"
    return lm["colours"]


def repetition(lm):
    digit = regex("[0-9]")
    lm += "Counting: 1, 2, 3" + capture(exactly_n_repeats(", " + digit, 2) + at_most_n_repeats(", 6", 1), "x")
    lm += ".\nPi is " + capture(one_or_more(digit) + optional("." + sequence(digit, 1, 4)), "pi")
    return lm["x"], lm["pi"]


def quoting(lm):
    source = "The shop opens at nine and closes at five."
    return (lm + f'"{source}" Once more: "' + substring(source, name="x"))["x"]


def span_settings(lm):
    return (lm + "Once upon a" + token_limit(with_temperature(gen("x"), 0.0), 3))["x"]


def blocks(lm):
    lm += "HTML: "
    with block("bold", opener="<b>", closer="</b>"):
        lm += "Hello" + gen(regex=" [A-Za-z]+")
    lm += string("!")
    return str(lm), lm["bold"]


def stateful_function(lm):
    @guidance
    def answer(lm, country):
        lm += f"""\
        Country: {country}
        Capital:{gen("city", regex=" [A-Z][a-z]+")}
        """
        return lm + lm["city"].upper()

    return str(lm + answer("Japan"))


@guidance(stateless=True)
def brackets(lm):
    return lm + "(" + select(["x", brackets()]) + ")"


def recursive_function(lm):
    return (lm + "((x)) ((x)) ((x)) " + capture(brackets(), "x"))["x"]


def matching(lm):
    grammar = "id=" + capture(regex("[a-z]") + zero_or_more(regex("[0-9]")), "id") + ";"
    partial = grammar.match("id=a", allow_partial=True).partial
    return grammar.match("id=a12;").captures, grammar.match("id=1;"), partial, grammar.forced_prefix()


def json_schema(lm):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return (lm + "Tom is 31. As JSON:\n" + json("x", schema=schema))["x"]


def json_pydantic(lm):
    class Pet(BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]
        barks: bool

    return (lm + "Rex is a dog that barks. As JSON:\n" + json("x", schema=Pet))["x"]


def lark_and_gbnf(lm):
    lm += "2+2=4\n3+3=6\n" + lark('start: D "+" D "=" D\nD: /[0-9]/', name="x")
    lm += "\nIs fire hot? Answer:" + lark(gbnf_to_lark('root ::= " " ("Yes" | "No")'), name="y")
    return lm["x"], lm["y"]


def variables(lm):
    lm = lm.set("a", "1").set("b", ["2"]).remove("a").copy() + "four"
    return "a" in lm, lm.get("a", "none"), lm["b"], len(lm)


def streaming(lm):
    return [str(part) for part in lm.stream() + "1, 2, 3," + gen(max_tokens=3)][-1]


def special_tokens(lm):
    return str(lm + special_token("<|im_start|>") + "assistant\nHello" + gen(max_tokens=2))


def top_k(lm):
    return (lm.with_sampling_params({"top_k": 1}) + "Salt and" + gen("x", temperature=1.5, max_tokens=1))["x"]


def chat(lm):
    with system():
        lm += "Answer in one word."
    with user():
        lm += "What is the capital of Spain?"
    with assistant():
        lm += gen("x", max_tokens=8)
    return str(lm)


def chat_without_a_system_message(lm):
    with user():
        lm += "Hi"
    return str(lm)


def log_prob(lm):
    return round((lm + "Grass is" + select([" green", " blue"], name="x")).log_prob("x"), 2)


def json_past_its_budget(lm):
    return (lm + "Ten fruits as JSON:\n" + json("x", schema={"type": "array"}, max_tokens=6))["x"]


def regex_where_the_model_would_stop(lm):
    return (lm + "She has 4" + gen("x", regex="[0-9]*", max_tokens=4) + " cats")["x"]


PROGRAMS = [
    free_text,
    stop_strings,
    stop_regex_and_suffix,
    regexes,
    select_strings,
    select_numbers_and_grammars,
    f_string,
    list_append,
    repetition,
    quoting,
    span_settings,
    blocks,
    stateful_function,
    recursive_function,
    matching,
    json_schema,
    json_pydantic,
    lark_and_gbnf,
    variables,
    streaming,
    special_tokens,
    top_k,
    chat,
    chat_without_a_system_message,
    log_prob,
    json_past_its_budget,
    regex_where_the_model_would_stop,
]
