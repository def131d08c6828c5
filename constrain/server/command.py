"""`constrain serve`."""

import argparse
import ipaddress
import os
import socket
import warnings
from dataclasses import fields

from constrain._arguments import check_count
from constrain.audit.records import AuditSettings
from constrain.audit.run.precisions import check_name, is_gguf, load_model
from constrain.audit.run.remote.client import KEY_VARIABLE, is_url
from constrain.errors import ConstrainWarning, MissingDependencyError, UsageError
from constrain.server.options import ServerOptions

_LIMITS = {
    "batch_size": (1, "answers that are decoded side by side"),
    "max_queue": (0, "answers that may wait for a row; past that, 429"),
    "max_body": (1, "bytes in a request; past that, 413"),
    "max_context": (2, "tokens in a prompt and its answer, if fewer than the model's own"),
    "compile_seconds": (1, "for the grammar of a request; past that, 400"),
    "drain_seconds": (0, "for the open requests after SIGTERM"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a Hugging Face name, a folder, or mock")
    add("--precision", default="fp32", help="one entry of the audit's --precisions (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit")
    add("--no-exact", dest="exact", action="store_false", help="let an answer depend on its batch mates")
    add("--no-heal", dest="heal", action="store_false", help="give the model the ids that generate would")
    add("--name", help="what requests call the model (default: as in --model)")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"what clients must send (default: ${KEY_VARIABLE}, or none)")
    add(
        "--cache-bytes",
        type=int,
        metavar="N",
        help="for shared prefixes (default: as in models.Transformers)",
    )
    for name, (_, meaning) in _LIMITS.items():
        default = getattr(ServerOptions, name)
        meaning += "" if default is None else f" (default: {default})"
        add(_flag(name), type=int, default=default, metavar="N", help=meaning)


def run(args: argparse.Namespace) -> int:
    try:
        from constrain.server.app import serve
    except ModuleNotFoundError as error:
        raise MissingDependencyError(f"{error}: install constrain-lm with its serve extra") from error

    options, settings = _options(args), _settings(args)
    # A port that is taken should not cost the time of loading a model.
    with listen(args.host, args.port) as listener:
        if not (options.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            message = f"anyone who can reach {args.host} may use the model; set {KEY_VARIABLE}"
            warnings.warn(message, ConstrainWarning, stacklevel=1)
        serve(load_model(settings, args.precision, args.cache_bytes), listener, options)
    return 0


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(f"cannot listen on {host:.100} at port {port}: {error}") from None
    # Connections inherit this. Without it, a response waits for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _settings(args: argparse.Namespace) -> AuditSettings:
    if is_url(args.precision):
        raise UsageError("--precision cannot be a URL; only the audit takes one")
    if args.exact and is_gguf(args.precision):
        raise UsageError("a GGUF file has no exact mode; add --no-exact")
    if args.cache_bytes is not None:
        check_count("--cache-bytes", args.cache_bytes, 0)
    settings = AuditSettings(model=args.model, revision=args.revision, exact=args.exact)
    check_name(args.precision, settings)
    return settings


def _options(args: argparse.Namespace) -> ServerOptions:
    given = {field.name: getattr(args, field.name) for field in fields(ServerOptions)}
    for name, (least, _) in _LIMITS.items():
        if given[name] is not None:
            check_count(_flag(name), given[name], least)
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key.strip() == key != "" and key.isascii() and key.isprintable()):
        raise UsageError("the API key must be printable ASCII, not empty and with no space around it")
    given.update(name=args.name or args.model, api_key=key)
    return ServerOptions(**given)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
