"""Text in which no run of 13 words comes twice by chance."""

import random

SYLLABLES = "ka lo mi ne su ta ré vö ди на ко лы".split()  # noqa: SIM905


def prose(count, seed, words=(60, 90)):
    chooser = random.Random(seed)

    def word():
        return "".join(chooser.choices(SYLLABLES, k=chooser.randint(1, 4)))

    return [" ".join(word() for _ in range(chooser.randint(*words))) for _ in range(count)]


def book(seed, words=15_000):
    """One long document."""
    return prose(1, seed, (words, words))[0]


def edited(text, every):
    return " ".join("changed" if n % every == every - 1 else each for n, each in enumerate(text.split()))
