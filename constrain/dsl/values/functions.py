"""`@guidance`: Python functions of an `lm`, as programs or as grammars."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple, overload

from constrain._arguments import shown
from constrain.dsl.values.dedent import dedent_literals
from constrain.dsl.values.grammars import Call, Grammar, Program, read_string
from constrain.errors import GrammarError, UnsatisfiableError, UsageError
from constrain.grammar.nodes import Rule
from constrain.matching import text_matcher

CACHED_GRAMMARS = 1_024

Stateless = bool | Callable[..., bool]


class _Build(NamedTuple):
    """A stateless call under way. Its rule is made when the call turns out to be recursive."""

    key: object
    rule: list[Rule]


_building: ContextVar[tuple[_Build, ...]] = ContextVar("building", default=())


def in_stateless_function() -> bool:
    return bool(_building.get())


class GuidanceFunction:
    """A decorated function. Call it without its `lm`."""

    def __init__(self, function: Callable[..., Any], stateless: Stateless, cache: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._stateless = function, stateless
        self._name: str = getattr(function, "__name__", type(function).__name__)
        try:
            self._full_signature = inspect.signature(function)
        except ValueError:
            raise UsageError(f"@guidance decorates a Python function, and {self._name} is built in") from None
        parameters = list(self._full_signature.parameters.values())
        if not parameters:
            raise UsageError(f"{self._name} must take an lm as its first argument")
        self.__signature__ = self._full_signature.replace(parameters=parameters[1:])
        self._cached = functools.lru_cache(CACHED_GRAMMARS, typed=True)(self._build_weakly) if cache else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call((), args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self._method, instance)

    @functools.cached_property
    def _method(self) -> Callable[..., Any]:
        """The function as a method, whose `lm` is its second parameter."""

        @functools.wraps(self._function)
        def method(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            return self._call((instance,), args, kwargs)

        parameters = list(self._full_signature.parameters.values())
        kept = [each for at, each in enumerate(parameters) if at != 1 or each.kind is each.VAR_POSITIONAL]
        method.__signature__ = self._full_signature.replace(parameters=kept)  # type: ignore[attr-defined]
        return method

    def _call(self, bound: tuple[object, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self._full_signature.bind(*bound, None, *args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{self._name}(): {error}; the caller leaves out the lm") from None
        stateless = self._stateless
        if not (stateless(*args, **kwargs) if callable(stateless) else stateless):
            return Program(Call(self._name, lambda lm: self._function(*bound, lm, *args, **kwargs)))
        # A cached grammar must not outlive a change to the instance that its hash can tell of.
        if self._cached is not None and (version := _hash((bound, args, *kwargs.values()))) is not None:
            return self._cached(tuple(map(_weakly, bound)), version, *args, **kwargs)
        return self._build(bound, *args, **kwargs)

    def _build_weakly(self, held: tuple[Any, ...], _version: int, /, *args: Any, **kwargs: Any) -> Grammar:
        bound = tuple(each() if isinstance(each, weakref.ref) else each for each in held)
        return self._build(bound, *args, **kwargs)

    def _build(self, bound: tuple[object, ...], /, *args: Any, **kwargs: Any) -> Grammar:
        key = (self, *map(id, bound), _identity(args), _identity(sorted(kwargs.items())))
        under_way = _building.get()
        for build in under_way:
            if build.key == key:
                if not build.rule:
                    build.rule.append(Rule(self._name))
                return Grammar(build.rule[0])
        build = _Build(key, [])
        token = _building.set((*under_way, build))
        try:
            grammar = self._checked(self._function(*bound, Grammar(), *args, **kwargs))
        except RecursionError:
            if under_way:
                raise
            raise GrammarError(f"{self._name} recurses too deeply: its arguments never repeat") from None
        finally:
            _building.reset(token)
        if not build.rule:
            return grammar
        build.rule[0].body = grammar.node
        if not any(outer.rule for outer in under_way):
            self._check_recursion(build.rule[0])
        return Grammar(build.rule[0])

    def _checked(self, result: object) -> Grammar:
        result = read_string(result) if isinstance(result, str) else result
        if isinstance(result, Program):
            raise GrammarError(f"{self._name} is stateless, but adds the stateful {shown(result, 60)}")
        if not isinstance(result, Grammar):
            raise UsageError(f"{self._name} must return its lm, not {type(result).__name__}")
        return result

    def _check_recursion(self, rule: Rule) -> None:
        try:
            text_matcher(rule)
        except UnsatisfiableError:
            raise UnsatisfiableError(f"{self._name} calls itself in every branch, so it never ends") from None


def _weakly(instance: object) -> object:
    """A key for the cache that does not keep the instance alive, where its class allows that."""
    try:
        return weakref.ref(instance)
    except TypeError:
        return instance


def _hash(value: object) -> int | None:
    try:
        return hash(value)
    except TypeError:
        return None


def _identity(value: object) -> object:
    """Equal for the same arguments. An object that may have changed since is never the same."""
    if value is None or isinstance(value, str | bytes | int | float | Grammar):
        return type(value), value
    return tuple(map(_identity, value)) if isinstance(value, tuple | list) else object()


@overload
def guidance(
    f: Callable[..., Any],
    *,
    stateless: Stateless = ...,
    cache: bool = ...,
    dedent: bool = ...,
    model: object = ...,
) -> GuidanceFunction: ...
@overload
def guidance(
    *, stateless: Stateless = ..., cache: bool = ..., dedent: bool = ..., model: object = ...
) -> Callable[[Callable[..., Any]], GuidanceFunction]: ...
def guidance(
    f: Callable[..., Any] | None = None,
    *,
    stateless: Stateless = False,
    cache: bool = False,
    dedent: bool = True,
    model: object = None,
) -> Any:
    """Turn `f(lm, ...)` into something that is called without `lm` and added to one.

    Args:
        stateless: Call `f` at once, to build a grammar. It may call itself, and go inside `select`, but
            cannot read captures. A function of the call's arguments decides for each call.
        cache: Keep the grammars of the latest stateless calls whose arguments can be hashed.
        dedent: Take the code's indentation out of string literals that span lines.
        model: Has no effect, as in guidance.
    """
    if f is None:
        return functools.partial(guidance, stateless=stateless, cache=cache, dedent=dedent)
    if not callable(f):
        raise UsageError(f"@guidance decorates a function, not {type(f).__name__}; its options are keywords")
    return GuidanceFunction(dedent_literals(f) if dedent else f, stateless, bool(cache))
