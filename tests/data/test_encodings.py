"""The encoding of a text file without a byte order mark is recognised or taken from the recipe."""

import codecs

import pytest

from truetune.data.read.text import _encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_that_starts_with_ascii_is_recognised(encoding):
    assert _encoding("Say привет\n".encode(encoding), None) == encoding


def test_a_first_character_that_suggests_the_wrong_byte_order_is_not_believed():
    assert _encoding("一个 example\n".encode("utf-16-le"), None) == "utf-8"


def test_a_stated_encoding_overrides_a_guess_but_not_a_mark():
    assert _encoding("a b".encode("utf-16-le"), "cp1252") == "cp1252"
    assert _encoding(codecs.BOM_UTF8 + b"a b", "cp1252") == "utf-8-sig"
