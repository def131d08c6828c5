"""Let the model call a Python function, with typed arguments, and answer from its result."""

from constrain import gen, models


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def main(lm):
    # The chat template decides how tools are described and called. That of SmolLM2-135M has no tools, so a
    # warning says that the format of Hermes is used.
    lm = lm.chat([{"role": "user", "content": "What is 1234 times 56?"}], tools=[multiply])
    # A model this small seldom calls a tool unless it must.
    lm += gen(tools=[multiply], tool_choice="required", max_tool_calls=1, max_tokens=40)
    lm += "The tool returned " + gen("answer", regex="[0-9]+")
    print(lm["tool_calls"], lm["answer"], sep="\n")
    return int(lm["answer"])


if __name__ == "__main__":
    main(models.Transformers("HuggingFaceTB/SmolLM2-135M-Instruct", exact=True))
