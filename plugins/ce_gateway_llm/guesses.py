"""How many tokens a text has, for when the server does not say."""

import re

#: Tokenizers first split a text much like this, and never join what they have split. So the
#: guess is a little low, and stopping an answer is not dearer than finishing it.
_pieces = re.compile(
    r"[\W_]?[A-Za-z]{1,12}|[0-9]{1,3}|\s{2,32}"
    r"| ?(?:[\u3000-\ud7ff]{1,2}|[\x80-\u2fff]{1,8}|[!-/:-@\[-`{-~]{1,4}\n{0,2})|.",
    re.ASCII | re.DOTALL,
).findall
#: Of a longer text, only so many samples of so many characters are read.
_SAMPLES, _SAMPLE = 32, 256
#: An event with more characters than this is taken for several tokens.
LONGEST_TOKEN = 24
_MAX_UNCOUNTED, _MAX_READ = 8192, 65_536


def guess_tokens(text: str) -> int:
    return len(_pieces(text)) if len(text) <= _MAX_READ else Sample(text).tokens()


class Sample:
    """So little of a text that it can be kept until a guess is needed."""

    __slots__ = ("_length", "_text")

    def __init__(self, text: str) -> None:
        self._text = text
        self._length = len(text)
        if (step := len(text) // _SAMPLES) > _SAMPLE:
            first = hash(text[:_SAMPLE]) % (step - _SAMPLE)  # No buyer can foresee this.
            starts = range(first, step * _SAMPLES, step)
            self._text = "".join([text[at : at + _SAMPLE] for at in starts])

    def tokens(self) -> int:
        return len(_pieces(self._text)) * self._length // (len(self._text) or 1)


class SeenOutput:
    """The output that has passed. `by_event` is for a server that sends each token by itself."""

    __slots__ = ("_counted", "_uncounted", "by_event", "events")

    def __init__(self, by_event: bool) -> None:
        self.by_event = by_event
        self.events = self._counted = 0
        self._uncounted = ""

    def add(self, text: str, events: int = 1) -> None:
        self.events += events
        if self.by_event:
            self._counted += guess_tokens(text) if len(text) > LONGEST_TOKEN else 1
        elif len(text) > _MAX_READ:
            self._counted += guess_tokens(text)
        else:
            self._uncounted += text
            if len(self._uncounted) > _MAX_UNCOUNTED:
                self.tokens()

    def add_tokens(self, count: int) -> None:
        self.events += count
        self._counted += count

    def tokens(self) -> int:
        pieces = _pieces(self._uncounted)
        # The last two may yet grow, so they are read again with what follows.
        last = pieces[-2:]
        self._counted += len(pieces) - len(last)
        self._uncounted = "".join(last)
        return self._counted + len(last)
