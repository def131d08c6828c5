"""The shipped grammars: their samples, and random walks checked by lark and by what would consume them."""

import random

import lark
import pytest

from constrain import UsageError, grammars, models
from tests.grammar.checkers import CHECKERS, FAVOURITES, read_csv, run_sql
from tests.grammar.oracle import lark_accepts
from tests.grammar.walks import accepts, walk

pytestmark = pytest.mark.filterwarnings("error::constrain.errors.ConstrainWarning")

AWKWARD_TABLES = {
    "order": ["group", "Id", 'say "hi"', "back\\slash", "größe"],
    "line items": ["id", "order", "a.b", "1st", "it's"],
    "t": ["t", "count"],
}


@pytest.mark.parametrize("name", grammars.NAMES)
def test_samples_and_walks(name):
    parameters, accept, reject = grammars.samples(name)
    grammar = grammars.load(name, **parameters)
    parser = lark.Lark(grammars.source(name, **parameters), lexer="dynamic_complete", ambiguity="forest")
    assert [text for text in accept + reject if accepts(grammar, text)] == accept
    rng = random.Random(0)
    walked = [walk(grammar, rng, rng.choice([10, 40, 120]), FAVOURITES[name]) for _ in range(100)]
    for text in accept + walked:
        CHECKERS[name](text, **parameters)
    assert all(
        lark_accepts(parser, text) for text in accept[:2] + [text for text in walked if len(text) < 60][:8]
    )


def test_a_grammar_loads_as_a_value_of_the_dsl():
    result = models.Mock("<s>1 + 2") + grammars.load("arithmetic", name="sum", max_tokens=20)
    assert result["sum"] == "1 + 2"
    assert result.value("sum").data == "add"


def test_sql_runs_on_tables_with_awkward_names():
    grammar = grammars.load(
        "sql", tables=AWKWARD_TABLES, joins=[("order", "t"), ("t", "line items", "order")]
    )
    rng = random.Random(0)
    for _ in range(150):
        run_sql(walk(grammar, rng, 120, FAVOURITES["sql"] + '"'), AWKWARD_TABLES)
    assert accepts(grammar, 'SELECT "say ""hi""", "order"."back\\slash" FROM "order"')
    assert not accepts(grammar, 'SELECT * FROM t JOIN "line items" ON t.t = "line items".id')


def test_sql_at_its_deepest_still_runs():
    inner = "1 + COALESCE(1, 1 + COALESCE(1, {}))"
    test = "1 NOT BETWEEN 1 AND " + inner.format("age")
    total = "SUM(DISTINCT " + inner.format("age") + ")"
    subquery = f"(SELECT {total} FROM users WHERE 1 = 1 OR 1 = 1 AND NOT {test})"
    text = (
        f"SELECT {inner.format(total)} AS id FROM users "
        f"WHERE 1 = 1 OR 1 = 1 AND NOT (1 = 1 OR NOT 1 IN {subquery}) "
        f"GROUP BY id HAVING NOT (NOT 1 = {inner.format(total)}) ORDER BY MAX(id)"
    )
    assert accepts(grammars.load("sql"), text)
    run_sql(text, {"users": ["id", "name", "age"]})


@pytest.mark.parametrize("columns", [None, 1, 60])
@pytest.mark.parametrize("delimiter", [";", "\t", "^", "]", "/", "-", "¦"])
def test_csv_parameters(columns, delimiter):
    grammar, rng = grammars.load("csv", columns=columns, delimiter=delimiter), random.Random(0)
    assert accepts(grammar, delimiter.join(["a,b"] * (columns or 2)))
    for _ in range(5):
        read_csv(walk(grammar, rng, 30, 'a"\n' + delimiter), columns, delimiter)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("yaml", {}, "choose from arithmetic, csv"),
        ("json", {"columns": 2}, "takes no parameters, not columns"),
        ("sql", {"table": {}}, "takes tables and joins, not table"),
        ("sql", {"tables": ["users"]}, "must map each table to its columns"),
        ("sql", {"tables": {"users": "id"}}, "the columns of users must be a list"),
        ("sql", {"tables": {"users": ["id", "ID"]}}, "'id' is twice"),
        ("sql", {"tables": {"users": ["a\nb"]}}, "is not a name"),
        ("sql", {"tables": {"users": ["id"]}, "joins": [("users", "x")]}, "two or more of the given tables"),
        ("sql", {"tables": {f"t{number}": ["id"] for number in range(31)}}, "joins="),
        ("csv", {"columns": 0}, "columns must be a number from 1"),
        ("csv", {"delimiter": '"'}, "delimiter must be one character"),
    ],
)
def test_wrong_parameters(name, parameters, message):
    with pytest.raises(UsageError, match=message):
        grammars.load(name, **parameters)
