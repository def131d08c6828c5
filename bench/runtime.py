"""The runtime beside a native build of llama.cpp: prefill, decoding, `lm.map` and peak memory.

    python -m bench.runtime LLAMA_CPP_BIN [--models 360M 1.7B] [--precisions fp16 int8 nf4]

LLAMA_CPP_BIN holds `llama-bench` and `llama-quantize`, built with GGML_NATIVE=ON. Writing the GGUF files
needs the `gguf` package. Each row is measured in a new process. Memory is read from Linux's /proc.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

import constrain
from bench.timing import print_table
from bench.workloads import EXTRACTION, PEOPLE, PERSON, TICKETS

PEERS = {"fp16": "F16", "int8": "Q8_0", "nf4": "Q4_0"}
PROMPT_TOKENS, NEW_TOKENS = 256, 48


def in_a_child(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(function):
    started = perf_counter()
    result = function()
    return perf_counter() - started, result


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def bandwidth():
    """Bytes a second: the best of several ways to read a gigabyte on torch's threads."""
    import numpy as np

    numbers = torch.from_numpy(np.ones(1 << 28, np.float32))
    rows, ones = numbers.view(-1, 4096), torch.ones(4096)
    ways = [numbers.sum, lambda: rows.sum(0), lambda: rows.view(8, -1).amax(0), lambda: rows @ ones]
    return numbers.nbytes / min(timed(way)[0] for way in ways for _ in range(3))


def write_f16(name, path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.backends.llamacpp.gguf_files import write_gguf

    write_gguf(
        path, AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name), "smollm"
    )


def gguf_file(tools, folder, name, kind):
    half, path = (folder / f"{Path(name).name}.{each}.gguf" for each in ("F16", kind))
    if not half.exists():
        in_a_child(write_f16, name, half)
    if not path.exists():
        subprocess.run([tools / "llama-quantize", half, path, kind], check=True, capture_output=True)
    return path


def peer(tools, path, repeats):
    """Tokens a second in prefill, and in decoding after the same prompt."""

    def speed(prompt, new, depth):
        sizes = ["-p", prompt, "-n", new, "-d", depth, "-r", repeats, "-t", torch.get_num_threads()]
        command = [tools / "llama-bench", "-m", path, "-o", "json", *map(str, sizes)]
        return median(
            json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["samples_ts"]
        )

    return speed(PROMPT_TOKENS, 0, 0), speed(0, NEW_TOKENS, PROMPT_TOKENS)


def ours(name, precision, repeats):
    # Everything that loading imports is imported first, so that it is not counted as the model's memory.
    import bitsandbytes  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    from constrain.backends.base import Feed
    from constrain.backends.transformers import TransformersBackend  # noqa: F401

    before = memory("VmRSS")
    loading, lm = timed(
        lambda: constrain.models.Transformers(name, precision=precision, exact=True, heal=False, draft=False)
    )
    backend = lm.engine
    ids = backend.tokenizer.encode(" ".join(TICKETS), special=False, at_start=True)[:PROMPT_TOKENS]
    prompt = lm + backend.hf_tokenizer.decode(ids)
    text = constrain.gen(max_tokens=NEW_TOKENS)
    prefill, decode = [], []
    for _ in range(repeats):
        backend.clear_cache()
        prefill.append(len(ids) / timed(lambda: backend.logits(Feed(ids)))[0])
        passes = backend.counters.passes
        seconds, _ = timed(lambda: prompt + text)
        assert backend.counters.passes - passes > NEW_TOKENS / 2, "the model ended its text too soon"
        decode.append((backend.counters.passes - passes) / seconds)
    peak, runtime = memory("VmHWM") - before, backend._current._runtime
    keys = (PROMPT_TOKENS + NEW_TOKENS) // 16 * runtime.model.kernels.page_bytes
    streamed = runtime.model.kernels.packer.packed_bytes + keys * (PROMPT_TOKENS + NEW_TOKENS / 2) / (
        PROMPT_TOKENS + NEW_TOKENS
    )

    lm = constrain.models.from_backend(backend)
    chats = [
        [{"role": "system", "content": EXTRACTION}, {"role": "user", "content": each}] for each in PEOPLE
    ]
    person = constrain.json("person", schema=PERSON, max_tokens=80)
    backend.clear_cache()
    together, rows = timed(lambda: lm.map(chats, person, progress=False))
    written = sum(len(backend.tokenizer.encode(row["person"], special=False, at_start=False)) for row in rows)
    return {
        "prefill": median(prefill),
        "decode": median(decode),
        "streamed": streamed,
        "map": written / together,
        "peak": peak,
        "needed": backend.identity.memory_bytes + keys,
        "loading": loading,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tools", type=Path, metavar="LLAMA_CPP_BIN")
    parser.add_argument("--models", nargs="+", default=["360M", "1.7B"], help="sizes of SmolLM2")
    parser.add_argument("--precisions", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gguf", type=Path, default=Path("build/gguf"), help="where the GGUF files are kept")
    args = parser.parse_args()
    args.gguf.mkdir(parents=True, exist_ok=True)
    most = in_a_child(bandwidth)
    speeds, batches = [], []
    for size in args.models:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        for precision in args.precisions:
            prefill, decode = peer(
                args.tools, gguf_file(args.tools, args.gguf, name, PEERS[precision]), args.repeats
            )
            found, label = in_a_child(ours, name, precision, args.repeats), f"{size} {precision}"
            share = found["decode"] * found["streamed"] / most
            speeds.append(
                [label, *beside(found["prefill"], prefill), *beside(found["decode"], decode), f"{share:.0%}"]
            )
            sizes = [
                f"{found['peak'] / 1e6:,.0f}",
                f"{found['needed'] / 1e6:,.0f}",
                f"{found['peak'] / found['needed']:.2f}",
            ]
            batches.append([label, found["map"], f"{found['map'] / decode:.2f}", *sizes, found["loading"]])
    print_table(
        f"Tokens a second on {torch.get_num_threads()} threads. Memory bandwidth: {most / 1e9:.1f} GB/s",
        ["Model", "Prefill", "llama.cpp", "Ratio", "Decode", "llama.cpp", "Ratio", "Of bandwidth"],
        speeds,
    )
    headings = [
        "Model",
        "`lm.map`",
        "Over llama.cpp's stream",
        "Peak MB",
        "Weights and KV",
        "Ratio",
        "Loading, s",
    ]
    print_table(f"{len(PEOPLE)} JSON extractions, and memory", headings, batches)


def beside(speed, peers):
    return speed, peers, f"{speed / peers:.2f}"


if __name__ == "__main__":
    main()
