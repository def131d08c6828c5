"""Turns the rules that lark has loaded into a tree of words, ready for weaving."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lark import Tree
from lark.grammar import Symbol
from lark.load_grammar import Grammar

from constrain._limits import limits
from constrain.errors import GrammarError
from constrain.grammar.budget import Budget
from constrain.grammar.build import chars, choice, repeat, sequence
from constrain.grammar.lark import trees
from constrain.grammar.lark.dialect import AND, NOT, Notes
from constrain.grammar.lark.options import ApplyOptions, Options
from constrain.grammar.lark.terminals import Terminals, Word, counts_of, spelling_of
from constrain.grammar.lark.weave import Foreign
from constrain.grammar.nodes import EMPTY, Node, Rule, Special
from constrain.grammar.ranges import of_text
from constrain.grammar.source import brief

CompileSchema = Callable[[Any], Node]

_STEPS_PER_TEMPLATE = 20
_JSON_FIRST = chars(of_text('{["-0123456789tfn'))


class _Scope(NamedTuple):
    """A rule, or one use of a template."""

    name: str
    arguments: tuple[Any, ...] = ()
    depth: int = 0


class Rules:
    """With `for_tree`, the spans are those of a parse tree, not those of captures and options."""

    def __init__(
        self,
        grammar: Grammar,
        notes: Notes,
        compile_schema: CompileSchema | None,
        apply_options: ApplyOptions | None,
        for_tree: bool,
    ) -> None:
        self._notes = notes
        self._compile_schema = compile_schema
        self._apply_options = apply_options
        self._for_tree = for_tree
        self._terminals = Terminals(notes)
        self._terminal_trees: dict[str, Any] = {name: tree for name, (tree, _) in grammar.term_defs}
        self._definitions: dict[str, Any] = {name: definition for name, *definition in grammar.rule_defs}
        self._rules: dict[tuple[str, tuple[Any, ...]], Rule] = {}
        self._waiting: list[tuple[Rule, _Scope]] = []
        self._leaves: dict[Any, Node] = {}
        self._budget = Budget("the templates of the grammar")
        self.words: list[Word] = []
        self.ignored = [self._word(self._terminal_tree(name), name, ignored=True) for name in grammar.ignore]

    def start(self, name: str) -> Rule:
        if name not in self._definitions:
            raise GrammarError(f"the grammar has no rule named {brief(name)}; start= picks another")
        start = self._rule(_Scope(name))
        while self._waiting:
            rule, scope = self._waiting.pop()
            rule.body = self._body(scope)
        return start

    def _rule(self, scope: _Scope) -> Rule:
        name, arguments, depth = scope
        if (name, arguments) not in self._rules:
            parameters, tree, _ = self._definitions.get(name) or ((), None, None)
            if tree is None:
                raise self._undefined(name, name in self._definitions)
            if len(parameters) != len(arguments):
                raise self._notes.error(f"{brief(name)} takes {len(parameters)} template arguments", name)
            if depth > limits.nesting:
                raise limits.exceeded("nesting", f"the expansion of the template {brief(name)}")
            self._budget.spend(_STEPS_PER_TEMPLATE if arguments else 0)
            self._rules[name, arguments] = Rule(name)
            self._waiting.append((self._rules[name, arguments], scope))
        return self._rules[name, arguments]

    def _undefined(self, name: str, declared: bool) -> GrammarError:
        reason = (
            "is only %declared: it needs a post-lexer, which cannot be enforced"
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
                return sequence([self._expression(child, scope) for child in children])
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
        self.words.append(self._terminals.word(self._terminals.regex(tree), name, ignored=ignored))
        return self.words[-1]

    def _foreign(self, spelling: str) -> Node | None:
        if spelling in (AND, NOT):
            raise self._notes.error("& and ~ belong in terminals, whose names are in capitals", spelling)
        kind, value = self._notes.inserts.get(spelling, ("", ""))
        if kind == "special":
            return Foreign(Special(value.encode(errors="replace")), None)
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
        if self._for_tree:
            return trees.branch(trees.leaf(sequence(options.words(text, ending)), "TEXT"), name, False)
        return options.around_terminal(text, ending)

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
