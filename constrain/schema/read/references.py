"""Finds what `$ref`, `$dynamicRef` and `$recursiveRef` point to, without fetching anything.

A plain pointer needs no URIs. The document is only indexed for other references and for nested `$id`s.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from constrain.schema.read.drafts import id_keyword, named_draft
from constrain.schema.sets.terms import Scope
from constrain.schema.sets.values import BadKeyword, UnenforceableKeyword, describe

_MAPS = frozenset(
    ["$defs", "definitions", "properties", "patternProperties", "dependencies", "dependentSchemas"]
)
_DATA = frozenset(["const", "default", "enum", "example", "examples"])
_RECURSIVE = ""  # the name under which `$recursiveAnchor` is a dynamic anchor
_MISSING = object()


@dataclass(slots=True)
class _Resource:
    uri: str
    draft: int
    document: Any
    anchors: dict[str, Any] = field(default_factory=dict)
    dynamic: dict[str, Any] = field(default_factory=dict)


class References:
    def __init__(self, root: Any, draft: int, documents: dict[str, dict[str, Any]]) -> None:
        self._root = root
        self._documents = {_joined("", uri): document for uri, document in documents.items()}
        self._draft = draft
        self._scopes: dict[tuple[int, ...], Scope] = {}
        self.root_scope = self._scopes[id(root),] = Scope(root, draft)

    def enter(self, scope: Scope, raw: Any) -> Scope:
        """The scope inside `raw`, a subschema met in `scope`."""
        return self._scope(scope, raw) if _starts_resource(raw, scope.draft) else scope

    def resolve(self, keyword: str, reference: object, scope: Scope) -> tuple[Any, Scope]:
        """The subschema that a reference points to, and the scope inside it."""
        if not isinstance(reference, str):
            raise BadKeyword(keyword, f"expected a URI, found {describe(reference)}")
        address, _, fragment = reference.partition("#")
        resource = self._find_resource(keyword, address, scope) if address else scope.resource
        draft = self._info(resource).draft if address else scope.draft
        fragment = unquote(fragment)
        target, resource = self._find(resource, fragment, draft)
        if target is _MISSING and not address:
            # Generators often give subschemas an id, and still mean their pointers to start at the root.
            target, resource = self._find(self._info(resource).document, fragment, draft)
        if target is _MISSING:
            raise BadKeyword(keyword, f"nothing is at {reference[:80]!r}")
        if keyword != "$ref" and fragment in self._info(resource).dynamic:
            resource = dict(self._dynamic(scope)).get(fragment, resource)
            target = self._info(resource).dynamic[fragment]
        return target, self._scope(scope, resource)

    def _find_resource(self, keyword: str, address: str, scope: Scope) -> Any:
        uri = _joined(self._info(scope.resource).uri, address)
        if uri not in self._index[1] and "://json-schema.org/" in uri:
            self._documents = _metaschemas() | self._documents
            del self._index
        resource = self._index[1].get(uri, self._documents.get(_joined("", address)))
        if resource is None:
            reason = f"{uri[:80]!r} is not in this document, and nothing is fetched; pass it in documents="
            raise UnenforceableKeyword(keyword, reason)
        return resource

    def _find(self, resource: Any, fragment: str, draft: int) -> tuple[Any, Any]:
        if fragment and not fragment.startswith("/"):
            return self._info(resource).anchors.get(fragment, _MISSING), resource
        target = resource
        for step in fragment.split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"), _MISSING)
            elif (
                isinstance(target, list | tuple)
                and step.isdecimal()
                and len(step) < 10
                and int(step) < len(target)
            ):
                target = target[int(step)]
            else:
                return _MISSING, resource
            if _starts_resource(target, draft):
                resource = target
        return target, resource

    def _scope(self, outer: Scope, resource: Any) -> Scope:
        if resource is outer.resource:
            return outer
        dynamic = self._dynamic(outer) if outer.draft > 7 else outer.dynamic
        key = (id(resource), *(hash((name, id(owner))) for name, owner in dynamic))
        return self._scopes.setdefault(key, Scope(resource, self._info(resource).draft, dynamic))

    def _dynamic(self, scope: Scope) -> tuple[tuple[str, Any], ...]:
        """For each dynamic anchor, the outermost resource on the way here that has it."""
        owners = dict.fromkeys(self._info(scope.resource).dynamic, scope.resource) | dict(scope.dynamic)
        return tuple((name, owners[name]) for name in sorted(owners))

    def _info(self, resource: Any) -> _Resource:
        return self._index[0].get(id(resource)) or _Resource("", self._draft, self._root)

    @cached_property
    def _index(self) -> tuple[dict[int, _Resource], dict[str, Any]]:
        """The resources by identity, and their subschemas by URI."""
        resources: dict[int, _Resource] = {}
        by_uri: dict[str, Any] = {}
        seen = set()
        stack = [
            (raw, _Resource(uri, named_draft(raw, self._draft), raw)) for uri, raw in self._documents.items()
        ]
        stack.append((self._root, _Resource("", self._draft, self._root)))
        while stack:
            raw, resource = stack.pop()
            if id(raw) in seen:
                continue
            seen.add(id(raw))
            if raw is resource.document or _starts_resource(raw, resource.draft):
                uri = _joined(resource.uri, _identifier(raw, resource.draft).partition("#")[0])
                resource = _Resource(uri, named_draft(raw, resource.draft), resource.document)
                resources[id(raw)] = resource
                by_uri.setdefault(resource.uri, raw)
            _note_anchors(raw, resource)
            stack += [(child, resource) for child in _subschemas(raw)]
        return resources, self._documents | by_uri


def _identifier(raw: Any, draft: int) -> str:
    identifier = raw.get(id_keyword(draft)) if isinstance(raw, dict) else None
    return identifier if isinstance(identifier, str) else ""


def _starts_resource(raw: Any, draft: int) -> bool:
    return _identifier(raw, draft)[:1] not in ("", "#") and (draft > 7 or "$ref" not in raw)


def _note_anchors(raw: dict[str, Any], resource: _Resource) -> None:
    if "#" in (identifier := _identifier(raw, resource.draft) or _identifier(raw, 4)):
        resource.anchors.setdefault(identifier.partition("#")[2], raw)
    if isinstance(name := raw.get("$anchor"), str):
        resource.anchors[name] = raw
    if isinstance(name := raw.get("$dynamicAnchor"), str):
        resource.anchors[name] = resource.dynamic[name] = raw
    if raw.get("$recursiveAnchor") is True:
        resource.dynamic.setdefault(_RECURSIVE, raw)


def _metaschemas() -> dict[str, Any]:
    from jsonschema_specifications import REGISTRY

    return {uri: REGISTRY.contents(uri) for uri in REGISTRY}


def _joined(base: str, address: str) -> str:
    try:
        if not address or any(any(urlsplit(uri)[:2]) for uri in (base, address)):
            return urljoin(base, address)
    except ValueError:
        return address
    # Between relative paths, `urljoin` would keep a leading `./` and drop a leading `../`.
    return posixpath.normpath(posixpath.join(posixpath.dirname(base), address)) + "/" * address.endswith("/")


def _subschemas(raw: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for keyword, value in raw.items():
        if isinstance(value, dict) and keyword in _MAPS:
            value = list(value.values())
        if keyword not in _DATA:
            children = value if isinstance(value, list | tuple) else (value,)
            yield from (child for child in children if isinstance(child, dict))
