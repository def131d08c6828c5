"""Extract a pydantic object from a sentence."""

from pydantic import BaseModel, Field

from constrain import assistant, json, models, user


class Person(BaseModel, extra="forbid"):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


def main(lm):
    with user():
        lm += "Give the name, age and city as JSON: Maria Lopez, 34, is a nurse who lives in Madrid."
    with assistant():
        lm += json("person", schema=Person, max_tokens=60)
    print(repr(lm.value("person")))
    return lm.value("person")


if __name__ == "__main__":
    main(models.Transformers("HuggingFaceTB/SmolLM2-135M-Instruct", exact=True))
