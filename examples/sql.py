"""Turn a question into SQL that can only name real tables and columns, and run it."""

import sqlite3
from contextlib import closing

from constrain import grammars, models

PROMPT = """\
-- Table staff has the columns name, city and age.
-- Select the city where age is under 30:
SELECT city FROM staff WHERE age < 30;
-- Select the age where name is Bo:
SELECT age FROM staff WHERE name = 'Bo';
-- Select the name where age is over 40:
"""


def main(lm):
    lm += PROMPT + grammars.load(
        "sql", name="query", tables={"staff": ["name", "city", "age"]}, max_tokens=30
    )
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE staff (name, city, age)")
        database.executemany("INSERT INTO staff VALUES (?, ?, ?)", [("Ada", "Leeds", 45), ("Bo", "Oslo", 28)])
        rows = database.execute(lm["query"]).fetchall()
    print(lm["query"].strip(), rows, sep="\n")
    return rows


if __name__ == "__main__":
    main(models.Transformers("HuggingFaceTB/SmolLM2-135M-Instruct", exact=True))
