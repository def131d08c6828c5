"""Each argument of each public callable, given each odd value, works or gets a short error of ours."""

import inspect
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import constrain
from constrain import ConstrainError, Grammar, Matcher, Program, Tool, Vocabulary, models, select
from constrain.backends.mock import MockBackend
from constrain.integrations.pytest import assert_no_regression
from tests.surface import exported, members
from tests.tiny_models import tiny_model, tiny_tokenizer

# No string here is a well-formed name of a model, so none is looked up.
ODD = {
    "None": None,
    "True": True,
    "-1": -1,
    "987": 987,
    "1.5": 1.5,
    "nan": float("nan"),
    "inf": float("inf"),
    "1j": 1j,
    "10**30": 10**30,
    "10**400": 10**400,
    "-10**5000": -(10**5000),
    "empty": "",
    "null character": "\0",
    "surrogate": "\ud800",
    "long": "? " * 500,
    "bytes": b"\xff",
    "path": Path("no such", "file"),
    "impossible path": Path("\0"),
    "[]": [],
    "[None]": [None],
    "[bytes]": [b"\xff"],
    "[surrogate]": ["\ud800"],
    "[huge]": [10**5000],
    "[[]]": [[]],
    "{}": {},
    "dict": {1: None},
    "array": np.zeros(3),
    "object": object(),
    "class": int,
    "function": lambda: None,
    "grammar": select(["a", "b"]),
}
# Most flags go by Python's truth, so more values would only repeat the work.
FOR_FLAGS = ["None", "-10**5000", "long"]


def add(first: int, second: int):
    return first + second


@cache
def backend():
    return MockBackend(script=lambda context: {"<s>": 0.9}, context_size=1024)


@cache
def lm():
    return models.from_backend(backend()) + "x" + select(["a", "b"], name="key")


@cache
def vocabulary():
    return Vocabulary([b"a", b"b", b"</s>"], [2])


def matcher():
    return Matcher(vocabulary(), select(["a", "b"], name="key"))


def tool():
    return Tool.from_callable(add)


def method(make, name):
    """A method of a new object for each call."""

    def call(**arguments):
        return getattr(make(), name)(**arguments)

    call.__signature__ = inspect.signature(getattr(make(), name))
    return call


CASES = [{"prompt": "x", "select": ["a", "b"]}]
AUDIT = {"cases": CASES, "model": lambda precision: MockBackend(), "precisions": "a", "out": "out"}

# A sound value for each parameter that has no default, by its name.
SOUND = {
    "backend": backend(),
    "boundary": matcher().boundaries()[0],
    "byte_string": "a",
    "callable": add,
    "data": b"a",
    "definition": {"name": "add"},
    "def_string": "a-c",
    "forbidden": "ab",
    "gbnf_grammar": 'root ::= "a"',
    "grammar": select(["a", "b"]),
    "high": "z",
    "key": "key",
    "lark": 'start: "a"',
    "lark_grammar": 'start: "a"',
    "low": "a",
    "matchers": [matcher()],
    "max_tokens": 3,
    "messages": [{"role": "user", "content": "a"}],
    "n": 0,
    "n_repeats": 2,
    "name": "key",
    "other": "a",
    "options": ["a", "b"],
    "out": vocabulary().new_mask(),
    "path": "file",
    "pattern": "a",
    "prefix": b"a",
    "prompts": ["a"],
    "role": "user",
    "s": "a",
    "sampling_params": {},
    "schema": {},
    "step_config": {},
    "strings": ["a"],
    "suffix": "a",
    "target_string": "a b",
    "temperature": 1,
    "text": "a",
    "token": 0,
    "tokens": [b"a"],
    "tools": [add],
    "value": "a",
    "vocabulary": vocabulary(),
}
SOUND_FOR = {
    "byte_range": {"low": b"a", "high": b"z"},
    "special_token": {"token": "<s>"},
    "gen": {"name": "key"},
    "guidance": {"f": lambda lm: lm + "a"},
    "Matcher.fill_masks": {"out": vocabulary().new_mask()[None]},
    "Vocabulary.from_tokenizer": {"tokenizer": tiny_tokenizer()},
    "ConstrainLogitsProcessor": {"tokenizer": vocabulary()},
    "Case": CASES[0],
    "Tool": {"description": ""},
    "is_exact": {"model": tiny_model()},
    "Transformers": {"model": tiny_model(), "tokenizer": tiny_tokenizer()},
    "LlamaCpp": {"model": "absent.gguf"},
    "exact": {"model": tiny_model()},
    "suite": {"name": "recall", "count": 1},
    "read_dataset": {"template": "{text}", "answer": "label"},
    "audit": AUDIT,
    "repair": {"cases": CASES, "model": "./absent", "out": "out"},
    "assert_no_regression": AUDIT | {"baseline": "baseline.json"},
    **{name: {"grammar": "csv"} for name in ("load", "samples", "source")},
}

# The library makes these, and users only read them.
RECORDS = {"Cause", "Explanation", "Match", "Model", "Overview", "Program", "Report", "Samples", "explain"}
RECORDS |= {"RepairReport"}
LEFT_OUT = {
    # These would try an address or start processes, or each run a whole audit.
    *(("audit", key) for key in ("ray", "isolate", "progress")),
    # These ask for endless work.
    *(
        (*call, count)
        for call in [("gen", "n"), ("suite", "count")]
        for count in ("987", "10**30", "10**400")
    ),
    ("json", "particles", "987"),
    # A function of the user's raises its own errors.
    *(
        (*call, label)
        for call in [("substring", "chunk"), ("Mock", "script")]
        for label in ("class", "function")
    ),
}

# Their sound calls are refused too, or need a file.
NEVER_SUCCEED = {
    *("commit_point", "Grammar.__getitem__", "Model.answers", "assert_no_regression"),
    *("LlamaCpp", "Model.load", "read_cases", "read_dataset", "read_report", "repair"),
}

# What goes into `**options`, and the defaults of the flags among them.
MORE_KEYWORDS = {
    "from_backend": dict.fromkeys(["temperature", "sampling_params", "on_overflow", "keep_head", "passes"])
    | {"heal": True, "jump_forward": True, "echo": False, "draft": False},
    "Mock": {key: each.default for key, each in inspect.signature(MockBackend).parameters.items()},
    "Transformers": dict.fromkeys(
        ["int8_threshold", "chat_template", "cache_bytes", "context_size", "device"]
    ),
    "LlamaCpp": dict.fromkeys(["n_ctx", "n_gpu_layers", "chat_template", "cache_bytes"]),
    "source": dict.fromkeys(["columns", "delimiter"]),
}


def callables():
    found = {}
    for name, value in exported().items():
        is_error = inspect.isclass(value) and issubclass(value, BaseException)
        if callable(value) and not is_error and ".base." not in name and value.__name__ not in RECORDS:
            found[value.__name__] = value
    makers = {models.Model: lm, Matcher: matcher, Vocabulary: vocabulary, Tool: tool}
    for cls, make in (makers | {Grammar: lambda: select(["a"])}).items():
        for name, member in members(cls).items():
            if inspect.isroutine(member):
                found[f"{cls.__name__}.{name}"] = method(make, name)
    return found


CALLABLES = callables()


def use(result):
    """What was built from an odd argument must not fail later either."""
    if isinstance(result, Tool):
        result = constrain.tool_prompt([result]) + constrain.gen(tools=[result], max_tokens=1)
    if isinstance(result, constrain.dsl.values.functions.GuidanceFunction):
        result = result()
    if isinstance(result, Grammar | Program):
        lm() + result
    elif isinstance(result, models.Model):
        result + "x" + select(["a", "b"])
    elif isinstance(result, AbstractContextManager):
        with result:
            lm() + "a"


def fault(function, arguments):
    try:
        use(function(**arguments))
    except ConstrainError as error:
        return f"a message of {len(str(error))} characters" if len(str(error)) > 400 else None
    except Exception as error:
        if function is assert_no_regression and "there is no baseline" in str(error):
            return None
        return f"{type(error).__name__}: {str(error)[:100]}"
    return None


def odd_calls(name):
    """The keyword, the label of its odd value, and all the arguments."""
    parameters = inspect.signature(CALLABLES[name]).parameters.values()
    defaults = {each.name: each.default for each in parameters if "variadic" not in each.kind.description}
    sound = {key: SOUND.get(key) for key, default in defaults.items() if default is inspect.Parameter.empty}
    sound |= SOUND_FOR.get(name, {})
    yield "", "", sound
    for key, default in (MORE_KEYWORDS.get(name, {}) | defaults).items():
        for label in FOR_FLAGS if isinstance(default, bool) or key == "progress" else ODD:
            if LEFT_OUT.isdisjoint([(name, key), (name, key, label)]):
                yield key, label, sound | {key: ODD[label]}


@pytest.fixture(autouse=True)
def _surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Drawing an audit's plots would take most of this file's time.
    monkeypatch.setattr("constrain.audit.run.runner.write_pages", lambda *arguments: None)


@pytest.mark.filterwarnings("ignore::constrain.ConstrainWarning")
@pytest.mark.parametrize("name", CALLABLES)
def test_odd_arguments(name):
    calls = odd_calls(name)
    *_, sound = next(calls)
    if name not in NEVER_SUCCEED:
        use(CALLABLES[name](**sound))
    found = ((key, label, fault(CALLABLES[name], arguments)) for key, label, arguments in calls)
    faults = [f"{key}={label}: {problem}" for key, label, problem in found if problem]
    assert not faults, "\n".join(faults)
