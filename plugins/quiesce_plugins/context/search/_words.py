"""A text as the terms that keyword search compares. Each is a number, so the index holds no text."""

import unicodedata
import zlib
from functools import lru_cache

import regex
import Stemmer  # type: ignore[import-not-found]

# Scripts that put no spaces between words, and Korean, which joins its particles to them.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = r"\p{L}\p{N}\p{M}"
_PIECE = regex.compile(rf"([[{_UNSPACED}]&&[{_LETTER}]]+)|([[{_LETTER}]--[{_UNSPACED}]]+)", regex.VERSION1)
# Accents and vowel points, which people leave out when they type, and marks that only steer the layout.
_OPTIONAL = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u00ad\u200c\u200d\ufe0f]")
_COMMON = """a about all also am an and any are as at be been being but by can could d did do does doing for from had
has have having he her him his how i if in into is it its just ll m may me might must my no not of on or our please re s
shall she should so some such t than that the their them then there these they this those to too ve very was we were
what when where which who whom why will with would you your"""
_SKIPPED = frozenset(_COMMON.split())


def terms(text: str) -> list[int]:
    """Words, by their English stem. Where words cannot be told apart, each character and each pair of them."""
    found: list[int] = []
    for unspaced, word in _PIECE.findall(_folded(text)):
        if unspaced:
            found += [zlib.crc32(unspaced[at : at + n].encode()) for n in (1, 2) for at in range(len(unspaced) - n + 1)]
        elif word not in _SKIPPED:
            found.append(_stem(word))
    return found


def share_not_latin(text: str) -> float:
    letters = regex.findall(r"\p{L}", text)
    return 1 - len(regex.findall(r"\p{Latin}", "".join(letters))) / len(letters) if letters else 0.0


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _OPTIONAL.sub("", unicodedata.normalize("NFKD", text).casefold()))


@lru_cache(50_000)
def _stem(word: str) -> int:
    return zlib.crc32(Stemmer.Stemmer("english", 0).stemWord(word).encode())  # one cannot be shared between threads
