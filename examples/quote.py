"""Answer with a quotation, which the model cannot make up."""

from constrain import models, substring

EXAMPLE = """\
Text: The pool is heated. Towels cost two pounds to hire. Children swim for free.
Question: What do towels cost?
Answer: two pounds

"""
SOURCE = "The library opens at nine. Members may borrow six books at a time. Late returns cost ten pence."


def main(lm):
    quotes = []
    for question in ("What do late returns cost?", "How many books may members borrow?"):
        # The model writes a space after the colon, so the source begins with one.
        answer = substring(" " + SOURCE, name="quote")
        out = lm + f"{EXAMPLE}Text: {SOURCE}\nQuestion: {question}\nAnswer:{answer}"
        quotes.append(out["quote"].strip())
        print(question, quotes[-1])
    return quotes


if __name__ == "__main__":
    main(models.Transformers("HuggingFaceTB/SmolLM2-135M-Instruct", exact=True))
