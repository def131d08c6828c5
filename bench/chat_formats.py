"""Conformance of tool-call formats: what a chat template itself writes must be accepted and parsed back.

    python -m bench.chat_formats chat-templates.jsonl.xz bfcl.jsonl.xz [--quick]

Each template is rendered by plain transformers, with the calls that BFCL accepts for its questions. A
template passes if, for every question, `reply_grammar` accepts that text, `parse_reply` gives the same calls,
and the grammar rejects the same turn with a wrong name and with an argument of a wrong type. It exits with 1
if fewer than 90% of the templates that write calls pass, or if one fails without having been refused.
"""

import argparse
import json
import lzma
import random
import re
import sys
import time
import warnings
from collections import Counter
from os.path import commonprefix

import jsonschema
from transformers.utils.chat_template_utils import render_jinja_template

import constrain
from constrain import models
from examples.audit_tools import json_schema

TARGET = 0.9
QUESTION = "Please help me."
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def read_lines(path):
    with (lzma.open if path.endswith(".xz") else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def first_choice(value):
    """In BFCL each key of an object has a list of accepted values, where "" means that it may be missing."""
    if isinstance(value, dict):
        listed = {key: each if isinstance(each, list) else [each] for key, each in value.items()}
        return {key: first_choice(each[0]) for key, each in listed.items() if each and each[0] != ""}
    return [first_choice(each) for each in value] if isinstance(value, list) else value


def read_questions(path):
    """The questions whose calls are valid under their own schemas, and how many others there are."""
    rows, questions = read_lines(path), []
    for row in rows:
        functions = [each | {"parameters": json_schema(each["parameters"])} for each in row["function"]]
        schemas = {each["name"]: each["parameters"] for each in functions}
        calls = [
            {"name": name, "arguments": first_choice(arguments)}
            for call in row["ground_truth"]
            for name, arguments in call.items()
        ]
        if all(jsonschema.Draft202012Validator(schemas[c["name"]]).is_valid(c["arguments"]) for c in calls):
            questions.append(
                (row["id"], [{"type": "function", "function": each} for each in functions], calls)
            )
    return questions, len(rows) - len(questions)


class Reference:
    """What a template writes, found with no help from constrain."""

    def __init__(self, template):
        self.template = template

    def render(self, tools, *replies):
        messages = [{"role": "user", "content": QUESTION}, *replies]
        options = {"add_generation_prompt": not replies, "bos_token": "<s>", "eos_token": "</s>"}
        text = render_jinja_template([messages], tools=tools, chat_template=self.template, **options)[0][0]
        return text.rpartition(QUESTION)[2]

    def turn(self, tools, calls):
        """The turn after the generation prompt, without its end. None if the template drops a call."""
        for content, write in ((c, w) for w in (dict, self.as_text) for c in ("", None)):
            listed = [
                {
                    "id": f"call{at:05}",
                    "type": "function",
                    "function": call | {"arguments": write(call["arguments"])},
                }
                for at, call in enumerate(calls)
            ]
            try:
                text = self.render(tools, {"role": "assistant", "content": content, "tool_calls": listed})
                prompt, plain = (
                    self.render(tools),
                    self.render(tools, {"role": "assistant", "content": "Hello"}),
                )
            except Exception:
                continue
            if all(text.count(name) >= count for name, count in Counter(c["name"] for c in calls).items()):
                return self.without_end(self.after_prompt(text, prompt), plain.rpartition("Hello")[2])
        return None

    @staticmethod
    def as_text(arguments):
        return json.dumps(arguments, ensure_ascii=False)

    @staticmethod
    def after_prompt(text, prompt):
        shared = len(commonprefix([text, prompt]))  # noqa: RUF071
        shared = next((m.start() for m in MARKER.finditer(prompt) if m.start() < shared < m.end()), shared)
        text, unshared = text[shared:], MARKER.findall(prompt[shared:])
        return text.removeprefix(unshared[-1]) if unshared else text

    @staticmethod
    def without_end(text, plain_end):
        places = [text.rfind(end) for end in MARKER.findall(plain_end)[:2] if end in text]
        return text[: min(places, default=None)]


def wrong_calls(tools, call):
    yield "a wrong name", call | {"name": "no_such_tool"}
    schema = next(
        tool["function"]["parameters"] for tool in tools if tool["function"]["name"] == call["name"]
    )
    for key in call["arguments"]:
        # Where strings have no quotes, no value of a string argument has a wrong type.
        if schema["properties"].get(key, {}).get("type", "string") != "string":
            yield "a wrong type", call | {"arguments": call["arguments"] | {key: "some words"}}
            return


def check(model, reference, tools, calls):
    """What went wrong with one question, if anything did, or "skipped" if the template cannot write it."""
    text = reference.turn(tools, calls) or reference.turn(tools, calls := calls[:1])
    if text is None:
        return "skipped"
    lm = model.chat([{"role": "user", "content": QUESTION}], tools)
    grammars = [lm.reply_grammar(tools), lm.reply_grammar(tools, "required")]
    if not all(grammar.match(text) for grammar in grammars):
        return f"rejected {text!r}"
    if (reply := lm.parse_reply(text, tools)) != {"content": "", "reasoning": "", "tool_calls": calls}:
        return f"parsed {text!r} as {reply}"
    for label, wrong in wrong_calls(tools, calls[0]):
        if (text := reference.turn(tools, [wrong])) and any(grammar.match(text) for grammar in grammars):
            return f"accepted {label}: {text!r}"
    return None


def judge(template, questions):
    """The verdict on a template, its details, and the number of questions that were checked."""
    reference, model = Reference(template), models.Mock(chat_template=template, eos="</s>")
    if not any(reference.turn(tools, calls[:1]) for _, tools, calls in questions[:5]):
        return "writes no calls", "", 0
    try:
        model.reply_format()
    except constrain.ConstrainWarning as warning:
        return "refused", str(warning), 0
    faults, checked = [], 0
    for name, tools, calls in questions:
        try:
            fault = check(model, reference, tools, calls)
        except constrain.ConstrainError as error:
            fault = repr(error)
        checked += fault != "skipped"
        faults += [] if fault in (None, "skipped") else [f"{name}: {fault}"]
    if faults:
        return "FAILED", f"{len(faults)} questions, such as {faults[0]:.600}", checked
    return "passed", f"{checked} questions", checked


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("templates", help='JSON lines of {"name", "template"}')
    parser.add_argument("bfcl", help='JSON lines of {"id", "function", "ground_truth"}')
    parser.add_argument("--quick", action="store_true", help="draw 25 questions for each template")
    arguments = parser.parse_args()
    warnings.simplefilter("error", constrain.ConstrainWarning)
    questions, invalid = read_questions(arguments.bfcl)
    print(f"{len(questions)} questions; {invalid} are left out, as their calls break their own schemas")
    verdicts, total, start = Counter(), 0, time.perf_counter()
    for row in read_lines(arguments.templates):
        drawn = random.Random(row["name"]).sample(questions, min(25, len(questions)))
        verdict, details, checked = judge(row["template"], drawn if arguments.quick else questions)
        verdicts[verdict] += 1
        total += checked
        print(f"{row['name']:<48} {verdict:<16} {details}", flush=True)
    writing = verdicts.total() - verdicts["writes no calls"]
    print(
        f"{verdicts['passed']} of {writing} templates that write calls passed, "
        f"{verdicts['refused']} were refused and {verdicts['FAILED']} failed: "
        f"{total:,} turns in {time.perf_counter() - start:.0f} s"
    )
    return int(not writing or verdicts["passed"] < TARGET * writing or verdicts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
