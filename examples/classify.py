"""Classify reviews in one batch, with the probability of each label and of none of them."""

from constrain import models, select

PROMPT = """\
Review: The soup was cold and the waiter was rude.
Sentiment: negative

Review: A lovely evening, we will be back.
Sentiment: positive

"""
REVIEWS = ["The best pizza I have ever had!", "Awful. We waited an hour and left hungry."]


def main(lm):
    # The model writes a space after the colon, so the options begin with one.
    label = select([" positive", " negative"], name="label", method="likelihood")
    rows = (lm + PROMPT).map([f"Review: {review}\nSentiment:" for review in REVIEWS], label)
    for review, row in zip(REVIEWS, rows, strict=True):
        odds = row.probabilities("label")
        print(f"{review}\n {row['label']} {odds[row['label']]:.0%}; neither label: {odds.outside:.0%}")
    return [row["label"].strip() for row in rows]


if __name__ == "__main__":
    main(models.Transformers("HuggingFaceTB/SmolLM2-135M-Instruct", exact=True))
