"""What the decode loop costs: forward passes, and the time outside them.

    python -m bench.decoding

Each row runs its prompts one at a time on a warm process. The time outside passes is the wall time less the
backend's own count, so it holds tokenising, masks, sampling and the cache's bookkeeping.
"""

import argparse
import time

import constrain
from bench.workloads import EXTRACTION, LABELS, PEOPLE, PERSON, ROUTING, TICKETS


def measure(name: str, lm: constrain.models.Model, system: str, prompts: list[str], grammar: object) -> None:
    with constrain.system():
        base = lm + system

    def answer(prompt: str) -> None:
        with constrain.user():
            asked = base + prompt
        with constrain.assistant():
            answered = asked + grammar
        if "label" in answered:
            answered.probabilities("label")

    lm.engine.clear_cache()
    answer(prompts[0])
    counters, calls = lm.engine.counters, len(prompts) - 1
    passes, inside, start = counters.passes, counters.seconds, time.perf_counter()
    for prompt in prompts[1:]:
        answer(prompt)
    total = time.perf_counter() - start
    passes, outside = counters.passes - passes, total - (counters.seconds - inside)
    print(
        f"| {name} | {passes / calls:.1f} | {1000 * outside / passes:.1f} | {outside / total:.1%} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--prompts", type=int, default=8, help="how many prompts a row times")
    arguments = parser.parse_args()
    lm = constrain.models.Transformers(arguments.model, precision=arguments.precision)
    tickets, people = TICKETS[: arguments.prompts + 1], PEOPLE[: arguments.prompts + 1]
    person = constrain.json("person", schema=PERSON)
    stepwise = constrain.models.from_backend(lm.engine, jump_forward=False)
    sampled = lm.with_sampling_params({"temperature": 0.8, "top_p": 0.95})

    print("| Work | Passes a call | Outside, ms a pass | Outside, share |\n|---|--:|--:|--:|")
    measure("Six labels, with probabilities", lm, ROUTING, tickets, constrain.select(LABELS, name="label"))
    measure("JSON, four keys", lm, EXTRACTION, people, person)
    measure("The same, `jump_forward=False`", stepwise, EXTRACTION, people, person)
    measure("Free text, greedy", lm, "Reply.", tickets, constrain.gen(max_tokens=16))
    measure("Free text, top-p", sampled, "Reply.", tickets, constrain.gen(max_tokens=16))


if __name__ == "__main__":
    main()
