"""Turns the rules that lark has loaded into a tree of words, ready for weaving."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lark import Tree
from lark.grammar import Symbol
from lark.load_grammar import Grammar

from constrain._limits import limits
from constrain.errors import GrammarError
from constrain.grammar import automata
from constrain.grammar.budget import Budget
from constrain.grammar.build import chars, choice, repeat, sequence
from constrain.grammar.lark import trees
from constrain.grammar.lark.dialect import AND, NOT, Insert, Notes
from constrain.grammar.lark.neighbours import Neighbours, holders
from constrain.grammar.lark.options import ApplyOptions, Options
from constrain.grammar.lark.terminals import Terminals, Word, counts_of, spelling_of
from constrain.grammar.lark.weave import DEDENT, INDENT, Foreign, Indentation, Wrapped
from constrain.grammar.nodes import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Intersection,
    Literal,
    Node,
    Rule,
    Sequence,
    Trigger,
)
from constrain.grammar.ranges import of_text
from constrain.grammar.regex.lexeme import Variant
from constrain.grammar.source import Source, brief

CompileSchema = Callable[[Any], Node]

_STEPS_PER_TEMPLATE = 20
_STEPS_PER_PARAMETER = 200
_BRACKETS = {b"(": 1, b"[": 1, b"{": 1, b")": -1, b"]": -1, b"}": -1}
_INDENTS = {"_INDENT": INDENT, "_DEDENT": DEDENT}
_JSON_FIRST = chars(of_text('{["-0123456789tfn'))


class _Scope(NamedTuple):
    """A rule, or one use of a template or of a parametric rule."""

    name: str
    arguments: tuple[Any, ...] = ()
    depth: int = 0
    parameter: int | None = None


class Rules:
    """With `for_tree`, the spans are those of a parse tree, not those of captures and options."""

    def __init__(
        self,
        grammar: Grammar,
        notes: Notes,
        compile_schema: CompileSchema | None,
        apply_options: ApplyOptions | None,
        read_nested: Callable[[Source], Foreign],
        for_tree: bool,
    ) -> None:
        self._notes = notes
        self._compile_schema = compile_schema
        self._apply_options = apply_options
        self._read_nested = read_nested
        self._for_tree = for_tree
        self._terminals = Terminals(notes)
        self._terminal_trees: dict[str, Any] = {name: tree for name, (tree, _) in grammar.term_defs}
        self._definitions: dict[str, Any] = {name: definition for name, *definition in grammar.rule_defs}
        self._rules: dict[tuple[str, tuple[Any, ...], int | None], Rule] = {}
        self._waiting: list[tuple[Rule, _Scope]] = []
        self._leaves: dict[Any, Node] = {}
        self._budget = Budget("the templates and parametric rules of the grammar")
        self.words: list[Word] = []
        self._names: dict[Word, str] = {}
        self._triggers: dict[Node, Node] = {}
        self._greedy: dict[Word, tuple[Node, str]] = {}
        self.ignored = [self._word(self._terminal_tree(name), name, ignored=True) for name in grammar.ignore]

    def start(self, name: str) -> Rule:
        if name not in self._definitions:
            raise GrammarError(f"the grammar has no rule named {brief(name)}; start= picks another")
        start = self._rule(_Scope(name))
        while self._waiting:
            rule, scope = self._waiting.pop()
            rule.body = self._body(scope)
        if self._triggers:
            self._lengthen_rivals(start)
        return start

    def indentation(self, start: Rule, unit: str) -> Indentation | None:
        """None for a grammar without indents."""
        if {INDENT, DEDENT}.isdisjoint(self._leaves.values()):
            return None
        named = {name: word for word, name in self._names.items()}
        if (newline := named.get("_NEWLINE") or named.get("_NL")) is None:
            raise self._notes.error(
                "_INDENT needs a terminal for line ends, named _NEWLINE or _NL", "_INDENT"
            )
        whole_lines = sequence([ANY_TEXT, Literal(b"\n")])
        newline.variants[:] = [
            Variant(Intersection((each.body, whole_lines)), each.precede) for each in newline.variants
        ]
        brackets: dict[Node, int] = {
            word: _BRACKETS[body.data]
            for word in self.words
            if len(word.variants) == 1
            and isinstance(body := word.variants[0].body, Literal)
            and body.data in _BRACKETS
        }
        return Indentation(unit, newline, brackets, holders(start, {newline, INDENT, DEDENT}))

    def _lengthen_rivals(self, start: Rule) -> None:
        """Free text that may begin beside a lazy rule takes all that it can, as in llguidance's lexer.

        Otherwise it could stop half-way through the lazy rule's ending, and leave the rest to its follower.
        """
        neighbours = Neighbours(start)
        expected = [neighbours.first[start], *neighbours.follow.values()]
        for word, (regex, name) in self._greedy.items():
            rivals = [
                trigger
                for lazy, trigger in self._triggers.items()
                if any(lazy in words and word in words for words in expected)
            ]
            has_follower = any(
                not isinstance(after, Foreign) or after.first for after in neighbours.follow[word]
            )
            texts = choice(variant.body for variant in word.variants)
            holding_rivals = Intersection((texts, sequence([choice(rivals), ANY_TEXT])))
            if has_follower and not automata.is_empty(holding_rivals):
                empty = [Variant(EMPTY)] * word.may_be_empty
                word.variants[:] = self._terminals.word(regex, name, ignored=True).variants + empty

    def _rule(self, scope: _Scope) -> Rule:
        name, arguments, depth, parameter = scope
        key = name, arguments, parameter
        if key not in self._rules:
            parameters, tree, _ = self._definitions.get(name) or ((), None, None)
            if tree is None:
                raise self._undefined(name, name in self._definitions)
            if len(parameters) != len(arguments):
                raise self._notes.error(f"{brief(name)} takes {len(parameters)} template arguments", name)
            if (parameter is None) == (name in self._notes.parametric):
                needs = "a parameter, as in ::0x0" if parameter is None else "no parameter"
                raise self._notes.error(f"{brief(name)} takes {needs}", name)
            if depth > limits.nesting:
                raise limits.exceeded("nesting", f"the expansion of the template {brief(name)}")
            self._budget.spend(_STEPS_PER_TEMPLATE * bool(arguments) + _STEPS_PER_PARAMETER * bool(parameter))
            self._rules[key] = Rule(name)
            self._waiting.append((self._rules[key], scope))
        return self._rules[key]

    def _undefined(self, name: str, declared: bool) -> GrammarError:
        reason = (
            "is only %declared: of post-lexers, only that for _INDENT and _DEDENT can be enforced"
            if declared
            else "is not defined"
        )
        return self._notes.error(f"{brief(name)} {reason}", name)

    def _body(self, scope: _Scope) -> Node:
        _, tree, settings = self._definitions[scope.name]
        alternatives = [self._alternative(child, scope, settings.expand1) for child in _alternatives(tree)]
        written = self._notes.rule_options.get(scope.name)
        return (
            self._with_options(choice(alternatives), scope.name, written) if written else choice(alternatives)
        )

    def _alternative(self, tree: Tree[Any], scope: _Scope, inline_single: bool) -> Node:
        children: list[Any] = tree.children
        aliased = tree.data == "alias"
        node = self._expression(children[0] if aliased else tree, scope)
        if not self._for_tree or scope.name.startswith("_"):
            return node
        return trees.branch(node, children[1].name if aliased else scope.name, inline_single and not aliased)

    def _expression(self, tree: Tree[Any], scope: _Scope) -> Node:
        children: list[Any] = tree.children
        match tree.data:
            case "expansions":
                return choice([self._expression(child, scope) for child in children])
            case "expansion":
                return self._expansion(children, scope)
            case "expr":
                return repeat(self._expression(children[0], scope), *counts_of(children[1:]))
            case "maybe":
                body = self._expression(children[0], scope)
                return trees.maybe(body) if self._for_tree else repeat(body, 0, 1)
            case "alias":
                raise self._notes.error("an alias cannot stand inside brackets", children[1].name)
        value = self._resolved(children[0], scope)
        if isinstance(value, Rule):
            return value
        if isinstance(value, Symbol) and not value.is_term:
            return self._rule(_Scope(value.name))
        return self._leaf(value, self._definitions[scope.name][2].keep_all_tokens)

    def _expansion(self, parts: list[Any], scope: _Scope) -> Node:
        if parts and (holds := self._computed(parts[-1], "%if", scope)) is not None:
            return self._expansion(parts[:-1], scope) if holds else NOTHING
        if parts and (parameter := self._computed(parts[0], "parameter", scope)) is not None:
            return self._rule(_Scope(parts[1].children[0].name, parameter=parameter))
        return sequence([self._expression(part, scope) for part in parts])

    def _computed(self, part: Tree[Any], kind: str, scope: _Scope) -> int | None:
        """The value of an expression over the rule's parameter, if `part` is one of this kind."""
        insert = self._notes.inserts.get(spelling_of(part)) if part.data == "value" else None
        return int(insert.value(scope.parameter or 0)) if insert and insert.kind == kind else None

    def _resolved(self, value: Any, scope: _Scope) -> Any:
        """A symbol, a literal or the rule of a template, with the scope's arguments filled in."""
        parameters = self._definitions[scope.name][0]
        if isinstance(value, Symbol):
            return scope.arguments[parameters.index(value.name)] if value.name in parameters else value
        if value.data != "template_usage":
            return value
        template = self._resolved(value.children[0], scope)
        if not isinstance(template, Symbol):
            raise self._notes.error("only a template can take arguments", value.children[0].name)
        arguments = tuple([self._resolved(argument.children[0], scope) for argument in value.children[1:]])
        return self._rule(_Scope(template.name, arguments, scope.depth + 1))

    def _leaf(self, value: Any, keep_all: bool) -> Node:
        name = value.name if isinstance(value, Symbol) else str(value.children[0])
        if value not in self._leaves:
            self._leaves[value] = self._foreign(name) or self._word(self._tree_of(value), name)
        hidden = name.startswith(("_", '"')) and name not in self._notes.inserts and not _is_range(value)
        if self._for_tree and (keep_all or not hidden):
            return trees.leaf(self._leaves[value], name if isinstance(value, Symbol) else "TEXT")
        return self._leaves[value]

    def _tree_of(self, value: Any) -> Any:
        return self._terminal_tree(value.name) if isinstance(value, Symbol) else value

    def _terminal_tree(self, name: str) -> Any:
        if self._terminal_trees.get(name) is None:
            raise self._undefined(name, name in self._terminal_trees)
        return self._terminal_trees[name]

    def _word(self, tree: Tree[Any], name: str, ignored: bool = False) -> Word:
        if name.startswith("__"):  # lark's name for what follows %ignore
            name = spelling_of(tree) or "%ignore"
        regex = self._terminals.regex(tree)
        self.words.append(self._terminals.word(regex, name, ignored=ignored))
        if not ignored:
            self._names[self.words[-1]] = name
        if not ignored and not isinstance(regex, Literal):
            self._greedy[self.words[-1]] = regex, name
        return self.words[-1]

    def _foreign(self, spelling: str) -> Node | None:
        if spelling in _INDENTS and self._terminal_trees.get(spelling, ...) is None:
            return _INDENTS[spelling]
        if spelling in (AND, NOT):
            raise self._notes.error("& and ~ belong in terminals, whose names are in capitals", spelling)
        kind, value = self._notes.inserts.get(spelling, Insert("", None))
        if kind == "tokens":
            return Foreign(value, None)
        if kind == "%lark":
            return self._read_nested(value)
        if kind == "%if":
            raise self._notes.error("%if belongs at the end of an alternative", spelling)
        if kind != "%json":
            return None
        if self._compile_schema is None:
            raise self._notes.error("%json cannot be used here", spelling)
        try:
            return Foreign(self._compile_schema(value), _JSON_FIRST)
        except GrammarError as error:
            raise type(error)(str(self._notes.error(f"in this %json, {error}", spelling))) from None

    def _with_options(self, body: Node, name: str, written: dict[str, str | None]) -> Node:
        try:
            options = Options(name, written, self._apply_options)
        except GrammarError as error:
            raise self._notes.error(str(error), name) from None
        if not options.needs_terminal:
            return body if self._for_tree else options.around(body)
        text = self._alone(self._inlined(self._definitions[name][1], name), name)
        ending = self._alone(self._terminal_tree(options.ending), options.ending) if options.ending else EMPTY
        head, tail = options.words(text, ending)
        if self._for_tree:
            body = trees.branch(trees.leaf(sequence([head, tail]), "TEXT"), name, False)
        else:
            body = options.around_terminal(text, ending, head, tail)
        if (trigger := options.trigger(text, ending)) is None:
            return body
        self._triggers[head] = trigger
        return Wrapped(body, lambda node: Sequence((Trigger(trigger), node)))

    def _alone(self, tree: Tree[Any], name: str) -> Node:
        return self._terminals.alone(self._terminals.regex(tree), name)

    def _inlined(self, tree: Any, name: str) -> Any:
        """The tree of a rule as that of one terminal."""
        if isinstance(tree, Tree):
            return Tree(tree.data, [self._inlined(child, name) for child in tree.children])
        if isinstance(tree, Symbol) and not tree.is_term:
            raise self._notes.error("a rule with lazy, stop or suffix can hold only terminals", name)
        return self._terminal_tree(tree.name) if isinstance(tree, Symbol) else tree


def _alternatives(tree: Tree[Any]) -> list[Tree[Any]]:
    """Those that %extend has added lie one level down."""
    return [
        inner
        for child in tree.children
        for inner in (child.children if child.data == "expansions" else [child])
    ]


def _is_range(value: Any) -> bool:
    return isinstance(value, Tree) and value.data == "range"
