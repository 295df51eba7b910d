import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mpk import text
from support import byte_tokenizer

BYTES = byte_tokenizer()


def pieces(tokenizer, prompt, tokens, stops=()):
    transcript, told = text.Transcript(tokenizer, prompt, stops), []
    for count, token in enumerate(tokens, 1):
        if not transcript.stopped:
            told.append(transcript.add([token], last=count == len(tokens)))
    assert transcript.text == "".join(told)
    return [piece for piece in told if piece]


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
    assert pieces(BYTES, BYTES.encode(prompt), BYTES.encode(continuation)) == list(continuation)


def test_a_character_cut_off_at_the_end_is_left_out():
    assert pieces(BYTES, BYTES.encode("a"), BYTES.encode("b日")[:-1]) == ["b"]


def test_a_character_begun_in_the_prompt_is_finished():
    tokens = BYTES.encode("a日b")
    assert pieces(BYTES, tokens[:2], tokens[2:]) == ["日", "b"]


def test_spaces_survive_and_special_tokens_do_not(sentence_pieces):
    tokens = [1, sentence_pieces.eos_token_id, 1, 2, 3, 2, 3, 4]
    assert pieces(sentence_pieces, [0], tokens) == [" world", " world", "é", "é", " ."]


@pytest.mark.parametrize("prompt", [[0] + [2, 3] * 20, [0] + [5] * 20])
def test_a_long_prompt_that_ends_in_bytes_or_special_tokens(sentence_pieces, prompt):
    assert pieces(sentence_pieces, prompt, [2, 3, 1]) == ["é", " world"]
    assert pieces(sentence_pieces, prompt, [1]) == [" world"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("abé", min_size=1), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_complete(continuation, stops):
    prefixes = [continuation[:end] for end in range(len(continuation) + 1)]
    seen = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), continuation)
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(pieces(BYTES, BYTES.encode("ab"), BYTES.encode(continuation), stops)) == expected


def test_only_the_start_of_a_stop_string_is_held_back():
    assert pieces(BYTES, [0], BYTES.encode("x<e<y<e"), ["<eos"]) == ["x", "<e", "<y", "<e"]
