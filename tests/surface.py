"""Describes the public surface. For a release: python -m tests.surface > tests/data/surface-VERSION.json"""

import argparse
import dataclasses
import enum
import importlib.util
import inspect
import json
import sys
from types import SimpleNamespace

from constrain import cli, limits

MODULES = [
    "constrain",
    "constrain.audit",
    "constrain.backends.base",
    "constrain.backends.exact",
    "constrain.grammars",
    "constrain.integrations.pytest",
    "constrain.integrations.transformers",
    "constrain.library",
    "constrain.models",
    "constrain.repair",
    "constrain.schema",
]
# What other code plugs into, with arguments that no user types.
PLUG_POINTS = ["constrain.backends.common", "constrain.integrations.vllm"]
# The models pass their other keywords on to these.
BACKENDS = [
    "constrain.backends.llamacpp.LlamaCppBackend",
    "constrain.backends.mock.MockBackend",
    "constrain.backends.transformers.TransformersBackend",
]


def _imported(name):
    """A module. The one for vLLM gets a stand-in for its base class where vLLM is absent."""
    if name != "constrain.integrations.vllm" or importlib.util.find_spec("vllm"):
        return importlib.import_module(name)
    base = "vllm.v1.worker.gpu.sample.logits_processor"
    sys.modules[base] = SimpleNamespace(LogitsProcessor=object)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[base]
        sys.modules.pop(name, None)


def _public_names(module):
    """`__all__`, or without one the functions and classes that the module defines."""
    own = (
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    )
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


def exported(modules=MODULES):
    """Each exported value, by its full name."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(_imported, modules)
        for name in _public_names(module)
    }


def members(cls):
    """The public methods and attributes of a class that are ours, and its operators."""
    names = {
        name
        for base in cls.__mro__
        if base.__module__.startswith("constrain")
        for name in (*vars(base), *inspect.get_annotations(base))
    }
    operators = {"__add__", "__radd__", "__call__", "__contains__", "__getitem__", "__len__", "__str__"}
    public = {name for name in names if not name.startswith(("_", "model_")) or name in operators}
    return {name: getattr(cls, name, None) for name in sorted(public)}


def _parameters(value):
    """Each as it would be written, without its type: `name`, `name=1`, `*args`, and a lone `*`."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return []
    written = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text[0] == "*" for text in written):
            written.append("*")
        # A stored format may get a new version.
        if parameter.name != "version":
            written.append(str(parameter.replace(annotation=parameter.empty)))
    return written


def _class_entries(name, cls):
    if issubclass(cls, BaseException):
        return {f"{name} is a {base.__name__}": [] for base in cls.__mro__[1:-2]}
    found = {name: [] if issubclass(cls, enum.Enum) else _parameters(cls)}
    return found | {f"{name}.{key}": _parameters(member) for key, member in members(cls).items()}


def _flag_entries():
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    found = {}
    for command, parser in commands.choices.items():
        needed = [action for action in parser._actions if action.required]
        found[f"constrain {command}"] = [(action.option_strings or [action.dest])[0] for action in needed]
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"constrain {command} {flag}"] = [
                    f"default={action.default!r}",
                    f"nargs={action.nargs}",
                ]
                found |= {f"constrain {command} {flag} {choice}": [] for choice in action.choices or ()}
    return found


def surface():
    """The parameters of everything public, by name."""
    found = {}
    for name, value in exported(MODULES + PLUG_POINTS).items():
        found |= _class_entries(name, value) if inspect.isclass(value) else {name: _parameters(value)}
    for name in BACKENDS:
        module, _, cls = name.rpartition(".")
        found[name] = _parameters(getattr(importlib.import_module(module), cls))
    found |= {f"constrain.limits.{field.name}": [] for field in dataclasses.fields(limits)}
    return found | _flag_entries()


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
