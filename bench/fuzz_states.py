"""Loads damaged saved states. Each must give a short `StateError`, or an `lm` that works.

python -m bench.fuzz_states --seconds 120

Bytes that are cut or flipped meet the checksum. Changed JSON fields and cache arrays get a new checksum,
so that they reach the readers behind it.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

import constrain as c
from constrain.dsl.saving import states as saving

_LONGEST_MESSAGE = 300
_ODD_VALUES = [
    *(None, True, False, -1, 0, 1, 7, 300, 10**9, 10**400, -(10**30), 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "user", "shift", "x" * 310, "\ud800", "\0", "(1,", "<|im_end|>"),
    *([], [[]], [0], [200, 159], ["x"], [None, None], [["x", True]], {}, {"x": 1}),
]


def session(lm: Any) -> Any:
    """A state with some of everything that a file can hold."""
    lm = lm.with_sampling_params({"seed": 3, "temperature": 0.6, "logit_bias": {9: 1.5}, "top_k": 40})
    with c.user():
        lm += "Count <|im_end|> 🦉"
    with c.assistant(), c.block("all", opener="<", closer=">"):
        lm += c.select([1, 2], name="n", list_append=True) + " " + c.select(["cat", "dog"], name="pet")
        lm += c.json("pair", schema=tuple[bool, bool]) + c.gen("text", regex="[a-z]{3}") + " é"
    return lm.set("note", {"a": [None]})


def write(path: Path, arrays: saving.Arrays, version: str = saving._VERSION) -> None:
    save_file(
        arrays, path, {"format": saving._FORMAT, "version": version, "sha256": saving._checksum(arrays)}
    )


def rewrite(
    source: Path, target: Path, change: Callable[[Any, saving.Arrays], object], **header: str
) -> None:
    """Copy a state with its JSON or its cache changed, under a checksum that fits."""
    arrays = load_file(source)
    document = json.loads(arrays.pop("state").tobytes())
    change(document, arrays)
    write(target, arrays | {"state": np.frombuffer(json.dumps(document).encode(), np.uint8)}, **header)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _change_field(document: Any, rng: random.Random) -> None:
    parent, key = rng.choice(list(_places(document)))
    if (roll := rng.random()) < 0.1:
        del parent[key]
    elif roll < 0.4 and type(parent[key]) is int:
        parent[key] += rng.choice([-2, -1, 1, 2, 100])
    else:
        parent[key] = rng.choice(_ODD_VALUES)


def _change_array(arrays: saving.Arrays, rng: random.Random) -> None:
    array = arrays.pop(name := rng.choice(sorted(arrays)))
    forms = [array[:-1], array[None], array.astype(np.float32), array.sum(), np.full_like(array, 100), ~array]
    if rng.random() < 0.9:
        arrays[name if rng.random() < 0.9 else "other"] = np.asarray(rng.choice(forms), order="C")


def damage(source: Path, target: Path, rng: random.Random) -> str:
    """Write a damaged copy, and say which kind it is."""
    kind = rng.choices(["cut", "flipped", "field", "array"], [1, 1, 7, 1])[0]
    data = bytearray(source.read_bytes())
    if kind == "cut":
        target.write_bytes(data[: rng.randrange(len(data))])
    elif kind == "flipped":
        # Half of the flips hit the header, which the checksum does not cover.
        end = rng.choice([len(data), 8 + int.from_bytes(data[:8], "little")])
        data[rng.randrange(end)] ^= 1 << rng.randrange(8)
        target.write_bytes(data)
    elif kind == "field":
        rewrite(source, target, lambda document, _: _change_field(document, rng))
    else:
        rewrite(source, target, lambda _, arrays: _change_array(arrays, rng))
    return kind


def _use(lm: Any, path: Path) -> None:
    """A changed field may be valid, yet ask for something that is refused later, such as a huge bias."""

    def go_on() -> None:
        with c.user():
            str(lm + "And?" + c.gen(max_tokens=1))

    str(lm), lm.token_ids, lm.sampling_params
    actions = [go_on, lambda: str(lm + c.gen(max_tokens=1)), lambda: lm.save(path)]
    for name in ("n", "pet", "pair", "text", "note"):
        readers = (lm.get, lm.value, lm.log_prob, lm.cut_short, lm.probabilities, lm.answers)
        actions += [lambda read=read, name=name: read(name) for read in readers]
    for action in actions:
        with suppress(c.ConstrainError):
            action()


def outcome(model: Any, path: Path) -> str:
    """Either `refused`, `loaded`, or what went wrong."""
    model.engine.clear_cache()
    try:
        try:
            lm = model.load(path)
        except c.StateError as error:
            return "refused" if len(str(error)) <= _LONGEST_MESSAGE else f"long message: {error!s:.80}"
        _use(lm, path)
    except Exception as error:
        return f"{error!r:.120}"
    return "loaded"


def outcomes(model: Any, folder: Path, seed: int) -> Iterator[tuple[str, str]]:
    """Without end, a kind of damage and its outcome."""
    source, target, rng = folder / "whole", folder / "damaged", random.Random(seed)
    session(model).save(source, cache=True)
    while True:
        yield damage(source, target, rng), outcome(model, target)


def main() -> int:
    from tests.tiny_models import tiny_backend

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--seconds", type=float, default=120, help="of CPU, for a mock and a tiny model together"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for model in (c.models.Mock(), c.models.from_backend(tiny_backend())):
        deadline = time.process_time() + args.seconds / 2
        with TemporaryDirectory() as folder:
            for found in outcomes(model, Path(folder), args.seed):
                counts[found] += 1
                if time.process_time() > deadline:
                    break
    for (kind, result), count in sorted(counts.items()):
        print(f"{count:7,}  {kind}: {result}")
    return int(any(result not in ("refused", "loaded") for _, result in counts))


if __name__ == "__main__":
    sys.exit(main())
