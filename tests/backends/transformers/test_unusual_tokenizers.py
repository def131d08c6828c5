"""Unusual tokenizers against their own decoders. The usual ones are in test_tokenizers.py."""

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from constrain import Matcher, Vocabulary, regex
from constrain.errors import VocabularyError


def byte_level(pieces):
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def test_pieces_outside_the_byte_alphabet_are_plain_text():
    pieces = ["Ġa", "Ã©", "  ", "é ñ", "\xa0", "\xad", "Ġ x", "\né", "日"]
    tokenizer = byte_level(pieces)
    texts = [tokenizer.decode([id_]) for id_ in range(len(pieces))]
    assert list(Vocabulary.from_tokenizer(tokenizer).tokens) == [text.encode() for text in texts]


def test_a_token_of_text_that_is_borrowed_for_padding_can_still_be_written():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level(["!", "a"]), eos_token="</s>")
    tokenizer.add_tokens(["<sep>"])
    tokenizer.pad_token_id, tokenizer.sep_token = 0, "<sep>"
    assert tokenizer.decode([1, 0, 2], skip_special_tokens=True) == "a!"
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    assert vocabulary.special_ids == {2, 3}
    assert Matcher(vocabulary, regex("!a")).accept(0)


def test_a_decoder_written_in_python_is_refused():
    tokenizer = byte_level(["a"])
    tokenizer.decoder = decoders.Decoder.custom(object())
    with pytest.raises(VocabularyError, match="this decoder"):
        Vocabulary.from_tokenizer(tokenizer)
