"""A long pair of texts is truncated text by text, and must get the tokens that the library gives it."""

from itertools import product

import pytest

from neuroevo.data import preprocessors

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[CLS]", "[SEP]", *(f"w{number}" for number in range(30))]


def tokenizer_for(limit, direction="right"):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "w0"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    library.enable_truncation(limit, direction=direction)
    return library, preprocessors.Tokenizer(library.to_str(), ["input_ids"], (0, 0), False)


@pytest.mark.parametrize("limit", [11, 12])
@pytest.mark.parametrize("direction", ["left", "right"])
def test_it_gets_the_same_tokens(limit, direction, monkeypatch):
    monkeypatch.setattr(preprocessors, "LONG_PAIR", 0)
    library, ours = tokenizer_for(limit, direction)
    for lengths in product([1, 3, 5, 9, 11, 12, 13, 14, 29, 30], repeat=2):
        pair = [" ".join(WORDS[2 : 2 + length]) for length in lengths]
        expected = library.encode(*pair)
        assert ours.prepared(pair) == (expected.ids, expected.type_ids)


def test_the_parts_that_are_cut_off_are_not_paired_up():
    library, ours = tokenizer_for(64)
    text = "w1 " * 2000
    assert len(ours._encoded(text, text).overflowing) < 20 < len(library.encode(text, text).overflowing)
