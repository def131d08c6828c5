"""Messages, chat templates, and the format in which a model reasons and calls tools. It needs no torch.

`messages` checks a conversation and `template` lays it out. `probing` reads a `format` from the template.
`grammar` and `arguments` turn a format into the grammar of a reply, and `parsing` reads a reply back.
"""

from constrain.chat.format import ReplyFormat
from constrain.chat.messages import read_messages
from constrain.chat.parsing import ReplyParser

__all__ = ["ReplyFormat", "ReplyParser", "read_messages"]
