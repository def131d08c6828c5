"""From a context and a grammar to text: healing, sampling, the decode loop and whole-answer search."""

from constrain.decoding.loop.result import Result, SpanResult
from constrain.decoding.loop.scoring import OptionScores, score_options
from constrain.decoding.prompt.context import Context
from constrain.decoding.records import Step, Token, Trace
from constrain.decoding.running import Run, generate
from constrain.decoding.scheduler import Scheduler
from constrain.decoding.settings import Sampling, Settings
from constrain.decoding.spans.labels import (
    Gen,
    Limit,
    SamplingOverride,
    Search,
    Select,
    gen_node,
    limited,
    searched,
    select_node,
    tempered,
)

__all__ = [
    "Context",
    "Gen",
    "Limit",
    "OptionScores",
    "Result",
    "Run",
    "Sampling",
    "SamplingOverride",
    "Scheduler",
    "Search",
    "Select",
    "Settings",
    "SpanResult",
    "Step",
    "Token",
    "Trace",
    "gen_node",
    "generate",
    "limited",
    "score_options",
    "searched",
    "select_node",
    "tempered",
]
