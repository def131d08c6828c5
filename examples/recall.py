"""Recall entries of a numbered list. Right or wrong, `select` gives what free generation gives."""

import random
import string

from constrain import gen, models, select


def main(lm):
    codes = [letter + digit for letter in string.ascii_uppercase for digit in string.digits]
    codes = random.Random(0).sample(codes, 25)
    lm += "".join(f"Entry {number:03}: {code}\n" for number, code in enumerate(codes, 1))

    answers = []
    for number in (1, 21):
        question = lm + f"\nWhich is {number:03}?\nEntry {number:03}:"
        free = question + gen("code", stop="\n", max_tokens=4)
        chosen = question + select([f" {code}" for code in codes], name="code")
        print(f"entry {number:03} is {codes[number - 1]}; free:{free['code']}; select:{chosen['code']}")
        answers.append((free["code"], chosen["code"]))
    print(chosen.explain("code"))
    return answers


if __name__ == "__main__":
    main(models.Transformers("HuggingFaceTB/SmolLM2-135M-Instruct", precision="int8", exact=True))
