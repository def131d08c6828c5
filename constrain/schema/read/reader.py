"""Reads a schema document into terms, one subschema at a time and only where a value can reach it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from constrain._limits import limits
from constrain.errors import SchemaError
from constrain.schema.read.containers import (
    ARRAY_KEYWORDS,
    OBJECT_KEYWORDS,
    list_at,
    mapping_at,
    read_array,
    read_object,
    subschema_at,
    subschemas_at,
)
from constrain.schema.read.drafts import draft_of, id_keyword, later_keywords
from constrain.schema.read.keywords import (
    BARE_TYPE_LEAVES,
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    TYPE_LEAVES,
    read_scalar,
    read_types,
    scalar_leaf,
)
from constrain.schema.read.mistakes import (
    ANNOTATIONS,
    inapplicable_keywords,
    lists_fields,
    meant_keyword,
    refuse_wrapper,
)
from constrain.schema.read.references import References
from constrain.schema.read.unevaluated import Applied, unevaluated
from constrain.schema.sets.budget import ExpansionBudget
from constrain.schema.sets.objects import ObjectShape
from constrain.schema.sets.strings import StringShape
from constrain.schema.sets.terms import (
    FALSE,
    IGNORED,
    TRUE,
    AllOf,
    AnyOf,
    Leaf,
    OneOf,
    PropertyNames,
    Scope,
    Shape,
    Subschema,
    Term,
    negate,
    pointer,
)
from constrain.schema.sets.values import (
    BadKeyword,
    UnenforceableKeyword,
    describe,
    enumeration,
    leaf_of,
    where_applicable,
)

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_APPLICATORS = frozenset([*_REFERENCES, "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"])
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_SCALAR = STRING_KEYWORDS | NUMBER_KEYWORDS | {"type"}
_COMPOUND = _APPLICATORS | {"not", "enum", "const", "propertyNames", *_UNEVALUATED}
_NESTING = _APPLICATORS | ARRAY_KEYWORDS | OBJECT_KEYWORDS
_LOCAL = _SCALAR | ARRAY_KEYWORDS | OBJECT_KEYWORDS
_KEYWORDS = _LOCAL | _COMPOUND
_KNOWN = _KEYWORDS | ANNOTATIONS
_TAG_KEYWORDS = {frozenset([*typed, keyword]) for keyword in ("enum", "const") for typed in ([], ["type"])}


class Reader:
    """`bare_integers` keeps `1.0` from being an integer.

    `warnings` has one message per topic, and `narrowed` is the latest to say that valid values are left out.
    """

    def __init__(
        self, document: Any, bare_integers: bool, lenient: bool, documents: dict[str, dict[str, Any]]
    ) -> None:
        refuse_wrapper(document, _KEYWORDS)
        self.budget = ExpansionBudget()
        self.warnings: dict[str, str] = {}
        self.narrowed = ""
        self.lenient = lenient
        self._bare_integers = bare_integers
        self._references = References(document, draft_of(document), documents)
        self._sources: dict[tuple[int, Scope], Subschema] = {}
        self._targets: dict[tuple[str, str, Scope], Term] = {}
        self._tags: dict[frozenset[str], Leaf] = {}
        self.root = self._term(document, self._references.root_scope, None, ("#",))

    def refuse(self, place: str, reason: str) -> None:
        """Raise for a keyword that cannot be enforced, unless the caller asked to go on without it."""
        if not self.lenient:
            raise SchemaError(f"{place}: {reason}. Pass lenient=True to go on without it") from None
        self.warnings[place] = f"{place} is not enforced: {reason}"

    def narrow(self, place: str, reason: str, topic: str | None = None) -> None:
        """Warn that valid values are left out."""
        self.narrowed = self.warnings.setdefault(topic or place, f"{place}: {reason}")

    def read(self, source: Subschema) -> Term:
        """What a subschema says, with its own subschemas still unread."""
        self.budget.place = source.place
        if source.body is None:
            if not later_keywords(source.scope.draft).isdisjoint(source.raw):
                self._drop_later_keywords(source)
            try:
                source.body = self._body(source)
            except UnenforceableKeyword as error:
                self.refuse(source.place(error.keyword), error.reason)
                source.body = self._read_without(source, error.keyword)
            except BadKeyword as error:
                raise SchemaError(f"{source.place(error.keyword)}: {error.reason}") from None
        return source.body

    def _drop_later_keywords(self, source: Subschema) -> None:
        """Validators ignore these. Under `oneOf` or `not`, enforcing them would let invalid values in."""
        later = later_keywords(source.scope.draft)
        for keyword in filter(later.__contains__, source.raw):
            message = f"{source.place(keyword)} is ignored: the draft that $schema names has no such keyword"
            self.warnings.setdefault(keyword, message)
        source.raw = {name: value for name, value in source.raw.items() if name not in later}

    def _read_without(self, source: Subschema, keyword: str) -> Term:
        dropped = {keyword}
        if keyword in (*_REFERENCES, "patternProperties"):
            # Which members count as additional or unevaluated depends on the dropped keyword.
            dropped |= {*_UNEVALUATED} if keyword in _REFERENCES else {*_UNEVALUATED, "additionalProperties"}
        if keyword not in source.raw or (keyword == "$ref" and _is_reference_alone(source.scope)):
            return IGNORED
        source.raw = {name: value for name, value in source.raw.items() if name not in dropped}
        return AllOf((self.read(source), IGNORED))

    def child(self, raw: Any, parent: Subschema, path: tuple[object, ...]) -> Term:
        return self._term(raw, parent.scope, parent, path)

    def _term(self, raw: Any, scope: Scope, parent: Subschema | None, path: tuple[object, ...]) -> Term:
        if not isinstance(raw, dict):
            if isinstance(raw, bool):
                return TRUE if raw else FALSE
            raise SchemaError(f"{pointer(parent, path)}: expected a schema, found {describe(raw)}")
        keywords = _KEYWORDS.intersection(raw)
        if not _KNOWN.issuperset(raw):
            self._check_unknown_keys(raw, keywords, parent, path)
        if not keywords:
            return TRUE
        if len(keywords) > 1 and (unused := inapplicable_keywords(raw, keywords)):
            message = f"{pointer(parent, (*path, min(unused)))} has no effect on the type {raw['type']}"
            self.warnings.setdefault("inapplicable", message)
        if "$schema" in raw:
            scope = self._references.enter(scope, raw)
        if keywords <= _SCALAR:
            if (leaf := _shared_leaf(raw, keywords, self._is_bare(scope))) is not None:
                return leaf
        elif keywords in _TAG_KEYWORDS and (leaf := self._tag_leaf(raw, scope)) is not None:
            return leaf
        if id_keyword(scope.draft) in raw:
            scope = self._references.enter(scope, raw)
        if parent and "$ref" in keywords and (len(keywords) == 1 or _is_reference_alone(scope)):
            # Skipping a bare reference lets all its uses share one term. `read` reports a bad one.
            with suppress(BadKeyword):
                return self._target("$ref", raw["$ref"], scope)
        source = self._sources.get((id(raw), scope))
        if source is None:
            source = self._sources[id(raw), scope] = Subschema(raw, scope, parent, path)
            source.has_subschemas = not _NESTING.isdisjoint(keywords)
            if source.depth > limits.nesting:
                raise limits.exceeded("nesting", f"{source.place()}: the depth of this schema")
        return source

    def _check_unknown_keys(
        self,
        raw: dict[str, Any],
        keywords: frozenset[str],
        parent: Subschema | None,
        path: tuple[object, ...],
    ) -> None:
        for key in raw:
            meant = None if key in _KNOWN or key in self.warnings else meant_keyword(key, _KEYWORDS)
            if meant and meant not in raw:
                self.warnings[key] = f"{pointer(parent, (*path, key))} is ignored; is it meant to be {meant}?"
        if "fields" not in self.warnings and lists_fields(raw, keywords):
            self.warnings["fields"] = (
                f"{pointer(parent, path)} has no keyword for its fields, so it allows any; they go under"
                ' properties, each with a schema such as {"type": "string"}'
            )

    def _is_bare(self, scope: Scope) -> bool:
        return self._bare_integers or scope.draft == 4

    def _tag_leaf(self, raw: dict[str, Any], scope: Scope) -> Leaf | None:
        """An enum of strings. Such tags tell most branches apart, so the leaf has them ready to compare."""
        if "const" in raw and "const" in later_keywords(scope.draft):
            return None
        values = raw["enum"] if "enum" in raw else [raw["const"]]
        if (
            raw.get("type", "string") != "string"
            or type(values) is not list
            or set(map(type, values)) != {str}
        ):
            return None
        tags = frozenset(values)
        if tags not in self._tags:
            self._tags[tags] = Leaf({"string": (StringShape(tags),)}, tags)
        return self._tags[tags]

    def _target(self, keyword: str, reference: Any, scope: Scope) -> Term:
        term = self._targets.get((keyword, reference, scope)) if isinstance(reference, str) else None
        if term is None:
            raw, inner = self._references.resolve(keyword, reference, scope)
            term = self._targets[keyword, reference, scope] = self._term(raw, inner, None, (reference,))
        return term

    def _body(self, source: Subschema) -> Term:
        raw = source.raw
        if "$ref" in raw and _is_reference_alone(source.scope):
            return self._target("$ref", raw["$ref"], source.scope)
        if _LOCAL.isdisjoint(raw):
            parts = [
                part for keyword in raw if keyword in _COMPOUND for part in self._compound(source, keyword)
            ]
            return parts[0] if len(parts) == 1 and type(parts[0]) is not Subschema else AllOf(parts)
        leaf = self._leaf(source)
        if _COMPOUND.isdisjoint(raw):
            return leaf
        parts = [leaf]
        inherits = False
        for keyword in raw:
            if keyword in _COMPOUND:
                parts += self._compound(source, keyword)
                inherits |= keyword in ("$ref", "allOf")
            elif keyword == "properties" and inherits:
                parts += _declare_later(leaf)
        return AllOf(parts)

    def _leaf(self, source: Subschema) -> Leaf:
        raw = source.raw
        shapes: dict[str, tuple[Shape, ...]] = {}
        for kind, widest in read_types(raw, self._is_bare(source.scope)).items():
            if kind == "object" and not OBJECT_KEYWORDS.isdisjoint(raw):
                found = read_object(source, self.child)
            elif kind == "array" and not ARRAY_KEYWORDS.isdisjoint(raw):
                found = read_array(source, self.child)
            else:
                found = read_scalar(raw, widest)
            if found:
                shapes[kind] = found
        return Leaf(shapes)

    def _compound(self, source: Subschema, keyword: str) -> list[Term]:
        raw = source.raw
        if keyword in ("enum", "const"):
            return [enumeration(keyword, list_at(raw, keyword) if keyword == "enum" else [raw[keyword]])]
        if keyword == "not":
            return [negate(subschema_at(source, keyword, self.child))]
        if keyword == "propertyNames":
            return [PropertyNames(subschema_at(source, keyword, self.child))]
        if keyword in _UNEVALUATED:
            return [unevaluated(source, keyword, self)]
        return [applied.term for applied in self._apply(source, keyword)]

    def applied(self, source: Subschema) -> Iterator[Applied]:
        """The keywords of `source` that apply subschemas to the value itself."""
        for keyword in filter(_APPLICATORS.__contains__, source.raw):
            yield from self._apply(source, keyword)

    def _apply(self, source: Subschema, keyword: str) -> Iterator[Applied]:
        raw = source.raw
        if keyword in _REFERENCES:
            target = self._target(keyword, raw[keyword], source.scope)
            yield Applied(target, [[(target,)]])
        elif keyword == "allOf":
            yield from (Applied(part, [[(part,)]]) for part in subschemas_at(source, keyword, self.child))
        elif keyword == "anyOf":
            parts = subschemas_at(source, keyword, self.child)
            yield Applied(AnyOf(parts), ([(part,), (negate(part),)] for part in parts))
        elif keyword == "oneOf":
            parts = subschemas_at(source, keyword, self.child)
            yield Applied(OneOf(parts, source), [[(part,) for part in parts]])
        elif keyword == "if":
            test, then, otherwise = (
                subschema_at(source, name, self.child) for name in ("if", "then", "else")
            )
            cases = [(test, then), (negate(test), otherwise)]
            yield Applied(TRUE if then is otherwise is TRUE else AnyOf(map(AllOf, cases)), [cases])
        else:
            for name, value in mapping_at(raw, keyword).items():
                if keyword == "dependentSchemas" or isinstance(value, dict | bool):
                    present = leaf_of(ObjectShape({name: TRUE}, frozenset([name])))
                    then, absent = self.child(value, source, (keyword, name)), negate(present)
                    # The drafts with `unevaluated*` have no `dependencies`, so it evaluates nothing.
                    splits = [[(present, then), (absent,)]] if keyword == "dependentSchemas" else []
                    yield Applied(AnyOf((absent, then)), splits)


def _is_reference_alone(scope: Scope) -> bool:
    """Whether the keywords beside a `$ref` are ignored."""
    return scope.draft <= 7


def _shared_leaf(raw: dict[str, Any], keywords: frozenset[str], bare: bool) -> Leaf | None:
    name = raw.get("type")
    if not isinstance(name, str):
        return None
    if len(keywords) == 1:
        return (BARE_TYPE_LEAVES if bare else TYPE_LEAVES).get(name)
    try:
        return scalar_leaf(bare, **{keyword: raw[keyword] for keyword in keywords})
    except (BadKeyword, TypeError):  # a wrong or unhashable value, which `Reader.read` reports
        return None


def _declare_later(leaf: Leaf) -> list[Term]:
    """Puts the keys of `leaf` after those of a `$ref` or an `allOf` that is written before them."""
    for shape in leaf.shapes.get("object", ()):
        if isinstance(shape, ObjectShape) and shape.declared:
            declared, shape.declared = shape.declared, ()
            return [where_applicable(ObjectShape({}, declared=declared))]
    return []
