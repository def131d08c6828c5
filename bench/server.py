"""`constrain serve` under load: its speed beside `llama-server`, and a soak.

    python -m bench.server speed LLAMA_CPP_BIN [--model 135M] [--precision nf4] [--requests 64]
    python -m bench.server soak [--model NAME] [--requests 10000]

LLAMA_CPP_BIN holds `llama-server` and `llama-quantize`, built with GGML_NATIVE=ON. Writing the GGUF files
needs the `gguf` package. The servers run one at a time, on loopback, and share the machine with the clients.
"""

import argparse
import json
import random
import shlex
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from statistics import mean, median
from time import perf_counter, sleep
from urllib.parse import urlsplit

import jsonschema
import psutil

from bench.timing import print_table
from bench.workloads import EXTRACTION, PERSON
from tests.server.processes import SERVE, llama_server, running

NAMES = [
    f"{first} {last}"
    for first, last in product(
        ["Maria", "Tom", "Yuki", "Amara", "Lars", "Priya", "David", "Elena"],
        ["Lopez", "Baker", "Tanaka", "Okafor", "Nilsson", "Sharma", "Cohen", "Rossi"],
    )
]
CITIES = ["Madrid", "Leeds", "Osaka", "Lagos", "Stockholm", "Lyon", "Pune", "Chicago", "Milan", "Cairo"]
JOBS = ["nurse", "plumber", "teacher", "lawyer", "chef", "dentist", "journalist", "pharmacist"]
SENTENCES = [
    "{name}, {age}, works as a {job} in {city}.",
    "At {age}, {name} is still the busiest {job} in {city}.",
    "The prize went to {name}, a {age}-year-old {job} from {city}.",
    "In {city} we met {name}, a {job} of {age}.",
]


def conversation(rng):
    """The instruction is shared, and the text is new, so that no cache holds a whole request."""
    facts = {"name": rng.choice(NAMES), "age": rng.randint(20, 80)}
    text = rng.choice(SENTENCES).format(**facts, city=rng.choice(CITIES), job=rng.choice(JOBS))
    return [{"role": "system", "content": EXTRACTION}, {"role": "user", "content": text}]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}}


def post(url, body, patience=None):
    """The status and the text. With `patience`, the client leaves after that many seconds."""
    # OpenAI's client would take a good share of the processor from the server.
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        if patience is not None:
            return sleep(patience)
        response = connection.getresponse()
        return response.status, response.read().decode()


def is_person(text):
    try:
        return jsonschema.Draft202012Validator(PERSON).is_valid(json.loads(text))
    except ValueError:
        return False


def measure(url, clients, requests):
    """Requests a second, the median seconds and the mean tokens of one, and how many were valid."""

    def extract(number):
        body = {
            "model": "m",
            "messages": conversation(random.Random(f"{clients} {number}")),
            "temperature": 0,
        }
        started = perf_counter()
        status, text = post(url, body | schema_format(PERSON) | {"max_tokens": 100})
        assert status == 200, text
        return perf_counter() - started, json.loads(text)

    with ThreadPoolExecutor(clients) as pool:
        # Each row or slot first gets the shared instruction, and the schema is compiled.
        warm = {"model": "m", "messages": conversation(random.Random(0)), "max_tokens": 1}
        list(pool.map(post, [url] * clients, [warm] * clients))
        extract(-1)
        started = perf_counter()
        seconds, responses = zip(*pool.map(extract, range(requests)), strict=True)
        rate = requests / (perf_counter() - started)
    tokens = mean(each["usage"]["completion_tokens"] for each in responses)
    valid = sum(is_person(each["choices"][0]["message"]["content"]) for each in responses)
    return rate, median(seconds), tokens, f"{valid}/{requests}"


def speed(args):
    import torch

    from bench.runtime import PEERS, gguf_file

    name, threads = f"HuggingFaceTB/SmolLM2-{args.model}-Instruct", torch.get_num_threads()
    args.gguf.mkdir(parents=True, exist_ok=True)
    path = gguf_file(args.tools, args.gguf, name, PEERS[args.precision])
    counts = {clients: min(args.requests, 16 * clients) for clients in args.clients}
    with running(
        *SERVE, "--model", name, "--precision", args.precision, "--batch-size", max(counts)
    ) as server:
        ours = {clients: measure(server.url, clients, count) for clients, count in counts.items()}
    rows = []
    for clients, count in counts.items():
        sizes = ["--parallel", clients, "--ctx-size", 256 * clients, "--threads", threads]
        with llama_server(
            args.tools / "llama-server", path, *sizes, *shlex.split(args.peer_arguments)
        ) as url:
            theirs = measure(url, clients, count)
        for label, (rate, seconds, *others) in (("constrain", ours[clients]), ("llama-server", theirs)):
            rows.append(
                [
                    f"{clients}, {label}",
                    *(f"{each:.2f}" for each in (rate, rate / theirs[0], seconds)),
                    *others,
                ]
            )
    print_table(
        f"JSON extraction with {name} in {args.precision} and {PEERS[args.precision]}, on {threads} threads",
        ["Clients", "Requests a second", "Ratio", "Median seconds", "Tokens an answer", "Valid"],
        rows,
    )


def mixed_request(number):
    """A function of the number alone. There are more schemas than the server remembers."""
    rng = random.Random(number)
    age = {"type": "integer", "minimum": 0, "maximum": 100 + min(int(rng.expovariate(0.06)), 99)}
    schema = {"type": "object", "properties": {"age": age, "city": {"type": "string"}}, "required": ["age"]}
    kind = rng.choice(
        [
            {"max_tokens": rng.randint(1, 12), "stop": "e"},
            {"max_tokens": 6, "logprobs": True, "top_logprobs": 3, "n": 2},
            {"structured_outputs": {"choice": JOBS[:3]}},
            {"structured_outputs": {"regex": "[0-9]{1,3}"}},
            {"max_tokens": rng.randint(10, 20), **schema_format(schema)},
            {"max_tokens": 8, "tools": [{"type": "function", "function": {"name": "wait"}}]},
            {"structured_outputs": {"regex": "(a"}} if rng.random() < 0.2 else {"max_tokens": 4},
        ]
    )
    sampling = {"temperature": rng.choice([0, 0.8]), "seed": number, "stream": rng.random() < 0.4}
    return {"messages": conversation(rng)[1:]} | kind | sampling


def outcome(url, number):
    """All of a response but its id and its time. A stream's choices are taken one after another."""
    status, text = post(url, mixed_request(number))
    parts = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.endswith("}")]
    choices = sorted(
        (each for part in parts for each in part.get("choices", ())), key=lambda each: each["index"]
    )
    return status, choices, [part.get("usage") or part.get("error") for part in parts]


def soak(args):
    from tests.tiny_models import tiny_folder

    serve = [*SERVE, "--model", args.model or tiny_folder(), "--precision", args.precision]
    serve += ["--cache-bytes", args.cache_bytes]
    outcomes, rows, step = {}, [], max(args.requests // 10, 1)
    with running(*serve) as server, ThreadPoolExecutor(args.clients) as pool:

        def send(number):
            if number % 10:
                outcomes[number] = outcome(server.url, number)
            else:
                post(server.url, mixed_request(number), patience=random.Random(-number).uniform(0, 0.2))

        process = psutil.Process(server.process.pid)
        for start in range(0, args.requests, step):
            list(pool.map(send, range(start, end := min(start + step, args.requests))))
            server.wait_for("constrain_rows_running", 0)
            compilers = sum(child.memory_info().rss for child in process.children())
            left = server.metric("constrain_requests_total", status="499")
            counts = (f"{count:,.0f}" for count in (left, server.metric("constrain_rows_cancelled")))
            rows.append([f"{end:,}", f"{process.memory_info().rss / 1e6:,.1f}", compilers / 1e6, *counts])
            print(*rows[-1], file=sys.stderr, flush=True)
    headings = ["Requests", "Server, MB", "Compilers, MB", "Clients that left early", "Rows freed for that"]
    print_table(f"Resident memory, with {args.clients} clients", headings, rows)
    statuses = Counter(status for status, *_ in outcomes.values())
    checked = random.Random(0).sample(sorted(outcomes), min(args.check, len(outcomes)))
    with running(*serve) as server:
        differing = [number for number in checked if outcome(server.url, number) != outcomes[number]]
    print(f"\nStatuses: {dict(statuses)}")
    print(
        f"Asked one at a time on a new server, {len(differing)} of {len(checked):,} differ.", *differing[:10]
    )
    return int(bool(differing or statuses.keys() - {200, 400}))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("speed")
    command.add_argument("tools", type=Path, metavar="LLAMA_CPP_BIN")
    command.add_argument("--model", default="135M", help="a size of SmolLM2")
    command.add_argument("--precision", default="nf4", choices=["fp16", "int8", "nf4"])
    command.add_argument("--clients", nargs="+", type=int, default=[1, 8, 32])
    command.add_argument("--requests", type=int, default=64, help="for each row, but at most 16 for a client")
    command.add_argument(
        "--gguf", type=Path, default=Path("build/gguf"), help="where the GGUF files are kept"
    )
    command.add_argument(
        "--peer-arguments", default="", help="more arguments for llama-server, as one string"
    )
    command.set_defaults(run=speed)
    command = commands.add_parser("soak")
    command.add_argument("--model", help="(default: a tiny random Llama)")
    command.add_argument("--precision", default="nf4")
    command.add_argument("--clients", type=int, default=32)
    command.add_argument("--requests", type=int, default=10_000, help="one client in ten leaves early")
    command.add_argument("--check", type=int, default=1000, help="how many to ask again, one at a time")
    command.add_argument("--cache-bytes", type=int, default=8 << 20, help="small, so that it is soon full")
    command.set_defaults(run=soak)
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
