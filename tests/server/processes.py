"""Servers in processes of their own, on a free port of the loopback interface."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import requests
import urllib3
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
SERVE = ("constrain.cli", "serve", "--port", "0", "--name", "m")


class Server:
    def __init__(self, process, url, key):
        self.process, self.url, self.root = process, url, url.removesuffix("/v1")
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120)
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers.update({"Authorization": f"Bearer {key}"} if key else {})

    def chat(self, text, structured=None, extra=None, **options):
        extra = (extra or {}) | ({"structured_outputs": structured} if structured else {})
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self.client.chat.completions.create(model="m", messages=messages, extra_body=extra, **options)

    def complete(self, prompt, structured=None, **options):
        extra = {"structured_outputs": structured} if structured else {}
        return self.client.completions.create(model="m", prompt=prompt, extra_body=extra, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get(f"{self.root}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if (each.name, each.labels) == (name, labels))

    def wait_for(self, name, value):
        """The deadline only keeps a failure from hanging."""
        deadline = time.monotonic() + 60
        while (found := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {found}"
            time.sleep(0.02)


@contextmanager
def running(module, *arguments, key=None):
    """`python -m module`, which must print its URL as `constrain serve` does."""
    environment = {name: value for name, value in os.environ.items() if name != "CONSTRAIN_API_KEY"}
    environment |= {"CONSTRAIN_API_KEY": key} if key else {}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())
            assert url, "the server did not start"
            server = Server(process, url[0], key)
            with server.client, server.http:
                yield server
        finally:
            process.terminate()


@contextmanager
def llama_server(program, model, *arguments):
    """The URL of llama.cpp's server on a GGUF file, once that has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--model", model, "--host", "127.0.0.1", "--port", port, "--offline", *arguments]
    root = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_healthy(root):
                assert process.poll() is None, f"llama-server ended with status {process.returncode}"
                time.sleep(0.2)
            yield f"{root}/v1"
        finally:
            process.terminate()


def _is_healthy(root):
    try:
        return urllib3.request("GET", f"{root}/health", retries=False, timeout=60).status == 200
    except urllib3.exceptions.HTTPError:
        return False
