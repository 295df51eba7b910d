import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mpk import text
from support import byte_tokenizer

BYTES = byte_tokenizer()


@pytest.fixture
def sentence_pieces():
    """As in Llama 2: a word's space is dropped at the start, and unknown characters fall back to bytes."""
    vocabulary = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "▁."]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1), st.text(st.characters(codec="utf-8", exclude_characters=text.UNFINISHED)))
def test_each_piece_is_a_whole_character(prompt, continuation):
    assert list(text.decode(BYTES, BYTES.encode(prompt), BYTES.encode(continuation))) == list(continuation)


def test_a_character_cut_off_at_the_end_is_left_out():
    assert list(text.decode(BYTES, BYTES.encode("a"), BYTES.encode("b日")[:-1])) == ["b"]


def test_a_character_begun_in_the_prompt_is_finished():
    tokens = BYTES.encode("a日b")
    assert list(text.decode(BYTES, tokens[:2], tokens[2:])) == ["日", "b"]


def test_spaces_survive_and_special_tokens_do_not(sentence_pieces):
    tokens = [1, sentence_pieces.eos_token_id, 1, 2, 3, 2, 3, 4]
    assert list(text.decode(sentence_pieces, [0], tokens)) == [" world", " world", "é", "é", " ."]
