"""Tells text that has already been through a chat template from text that mentions a special token.

One document can't show that, so each piece's first documents are sampled, and the store's counts decide.
"""

from collections import Counter
from functools import cached_property

from lm_datamodules.documents import IS_CHAT, Chat, LongText, Remark
from lm_datamodules.errors import printable
from lm_datamodules.tokenization import Tokenizer

# A remark on each sampled document, followed by the first special token that it spells, if any.
SAMPLED = Remark.MILD + "sampled "
_AT_AN_END = Remark(SAMPLED + "with a special token at an end")
_SAMPLED_DOCUMENTS = 100
# A corpus is rendered if over these shares of the sample spell a special token: anywhere, or at an end.
_MOST_ANYWHERE = 0.5
_MOST_AT_AN_END = 0.05


class RenderedTextSampler:
    """Makes remarks on the first documents of a piece. `left` says how many more it wants to see."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.left = _SAMPLED_DOCUMENTS

    def look_at(self, content: str | LongText | Chat) -> list[Remark]:
        self.left -= 1
        text = content if isinstance(content, str) else ""
        if isinstance(content, Chat) and content.plain:
            text = "".join(content.texts())
        token = self._tokenizer.control_token_in(text)
        if self._tokenizer.parses_special_tokens:
            return [IS_CHAT] if token and isinstance(content, str) and self._has_turns(text) else []
        remarks = [Remark(SAMPLED + printable(token or ""))]
        if token and (text.lstrip().startswith(token) or text.rstrip().endswith(self._control_tokens)):
            remarks.append(_AT_AN_END)
        return remarks

    def _has_turns(self, text: str) -> bool:
        """Whether it has special tokens besides the BOS and EOS that any document may have."""
        text = text.strip().removeprefix(self._tokenizer.bos_token or "")
        return bool(self._tokenizer.control_token_in(text.removesuffix(self._tokenizer.eos_token or "")))

    @cached_property
    def _control_tokens(self) -> tuple[str, ...]:
        return tuple(filter(self._tokenizer.control_token_in, self._tokenizer.special_tokens))


def sign_of_rendering(remarks: Counter[str]) -> str | None:
    """What shows that the text of a store with these remarks is already rendered, if anything does."""
    tokens = Counter(
        {text.removeprefix(SAMPLED): count for text, count in remarks.items() if text.startswith(SAMPLED)}
    )
    at_an_end = tokens.pop(_AT_AN_END.reason.removeprefix(SAMPLED), 0)
    sampled = tokens.total()
    spelling = sampled - tokens.pop("", 0)
    if spelling <= _MOST_ANYWHERE * sampled and at_an_end <= _MOST_AT_AN_END * sampled:
        return None
    [(commonest, _)] = tokens.most_common(1)
    return f"{spelling:,} of {sampled:,} sampled documents spell a special token, such as {commonest}"
