"""Text as a supply: which stores a source fills, and their keys."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from typing import Any, Literal

from lm_datamodules.documents import Chat, Skipped
from lm_datamodules.errors import SourceError
from lm_datamodules.files.memo import digest
from lm_datamodules.sources.base import Source
from lm_datamodules.sources.reading import parses_special_tokens, qualified_name
from lm_datamodules.store.build import Target, build, is_ready
from lm_datamodules.store.folders import Cache, RemoteFolder
from lm_datamodules.store.manifest import Manifest, Need, load_manifest
from lm_datamodules.store.parts import TRAIN, VAL, Holdout, checked_documents, decide_holdout, route
from lm_datamodules.store.piece import Encoder
from lm_datamodules.store.reader import Store, fetch
from lm_datamodules.store.supply import Split, SplitName, Supply, Terms
from lm_datamodules.tokenization.parsing import ParsingTokenizer

logger = logging.getLogger("lm_datamodules")


class TextSupply(Supply):
    """With `namesake`, another class of its class's name is in use too, so its module joins its key."""

    def __init__(self, source: Source, cache: Cache) -> None:
        self.source, self._cache, self.namesake = source, cache, False

    def prepare(self, terms: Terms, executor: Executor | None, local_copy: bool) -> None:
        cache, targets, name = terms.cache, self._targets(terms), terms.settings.name
        label = name if terms.split == "train" else f"{name} ({terms.split})"
        build(self.source, self._encoder(terms), terms.val_fraction, targets, cache.stores, executor, label)
        for target in targets.values():
            folder, mirror = cache.stores / target.key, cache.mirror / target.key
            if isinstance(folder, RemoteFolder) and local_copy and not is_ready(mirror, target.need):
                fetch(folder, mirror, target.need)
        if manifest := load_manifest(cache.stores / targets[TRAIN].key):
            self._report(manifest, terms.settings.label)

    def open(self, terms: Terms) -> dict[SplitName, Split]:
        splits: dict[SplitName, Split] = {}
        for side, target in self._targets(terms).items():
            store = Store(terms.cache.mirror / target.key, target.need)
            split = terms.opened(store.stream, target.recipe, self.source.describe(), store)
            splits["val" if side == VAL else terms.split] = split
        return splits

    def identity(self) -> dict[str, Any]:
        return self.source.identity() | (
            {"class": qualified_name(type(self.source))} if self.namesake else {}
        )

    def contents(self) -> frozenset[str]:
        return self.source.contents()

    @property
    def is_whole(self) -> bool:
        return not self.source.filters and self.source.fraction_range is None

    def holdout_clash(self, other: Supply) -> str | None:
        mine, theirs = self.identity(), other.identity()
        if all(mine.get(setting) == theirs.get(setting) for setting in ("split", "separator", "regrouped")):
            return None
        return (
            "but cut it into different documents, so one would train on the other's validation text. "
            "Give both the same `split` and `separator`, or a `val_source`."
        )

    def own_split(self, split: Literal["val", "test"]) -> Supply | None:
        if (own := self.source.own_split(split)) is None:
            return None
        own.attach(self._cache.local)
        own.adopt(self.source.pin())
        return TextSupply(own, self._cache)

    def branch(self) -> str | None:
        return self.source.branch()

    def pin(self) -> Any:
        return self.source.pin()

    def adopt(self, pin: Any) -> None:
        self.source.adopt(pin)

    def training_texts(self, terms: Terms) -> Iterator[str]:
        """The text that is not held out. A token of `max_tokens` counts as 4 characters."""
        source = self.source
        readers, reading = source.readers(), (terms.tokenizer, source.on_error == "skip")
        holdout = decide_holdout(readers, *reading, terms.val_fraction) if terms.val_fraction else Holdout(0)
        if holdout is None:
            raise SourceError(f"{source.describe()} gave no document. {source.explain_empty()}")
        left = 4 * (terms.settings.max_tokens or math.inf)
        for reader in readers:
            with closing(checked_documents(reader, *reading)) as documents:
                for item in route(documents, holdout, terms.tokenizer):
                    if isinstance(item, Skipped) or item[0] != TRAIN:
                        continue
                    content = item[1][0]
                    for text in content.texts() if isinstance(content, Chat) else [content]:
                        yield text
                        left -= len(text)
                    if left <= 0:
                        return

    def _encoder(self, terms: Terms) -> Encoder:
        tokenizer, settings = terms.tokenizer, terms.settings
        bos_id = tokenizer.bos_id if settings.add_bos else None
        eos_id = tokenizer.eos_id if settings.add_eos else None
        return Encoder(
            ParsingTokenizer(tokenizer) if parses_special_tokens(self.source) else tokenizer, bos_id, eos_id
        )

    def _targets(self, terms: Terms) -> dict[str, Target]:
        """The stores to fill, by side. Without a holdout, all of the source is on the training side."""
        settings, encoder = terms.settings, self._encoder(terms)
        recipe: dict[str, Any] = {
            "source": self.identity(),
            "tokenizer": terms.tokenizer.fingerprint,
            "bos_id": encoder.bos_id,
            "eos_id": encoder.eos_id,
        }
        if spellings := _template_tokens(terms):
            recipe["template_tokens"] = spellings
        needs = {"train": Need(tokens=settings.max_tokens), "val": Need(documents=settings.val_docs)}

        def target(of: SplitName, **rule: object) -> Target:
            about = {
                "stage": settings.name,
                "split": of,
                "source": self.source.describe().encode(errors="backslashreplace").decode(),
                "tokenizer": terms.tokenizer.name,
                "class": qualified_name(type(self.source)),
            }
            return Target(recipe | rule, needs.get(of, Need()), about)

        if not terms.val_fraction:
            return {TRAIN: target(terms.split)}
        return {
            TRAIN: target("train", val_fraction=terms.val_fraction, side=TRAIN),
            VAL: target("val", val_fraction=terms.val_fraction, side=VAL),
        }

    def _report(self, manifest: Manifest, label: str) -> None:
        source, present = self.source, qualified_name(type(self.source))
        if (
            "class" in manifest.recipe["source"]
            and (maker := manifest.about.get("class", present)) != present
        ):
            logger.warning(
                "%s: %s takes the tokens that %s stored under the same name and fingerprint. If it "
                "gives other text, change its fingerprint",
                *(label, present, maker),
            )
        if skipped := manifest.skipped:
            counts = ", ".join(f"{count:,} ({reason})" for reason, count in skipped.most_common())
            logger.warning("%s: records skipped in %s: %s", label, source.describe(), counts)
        if manifest.holdout["lowest"] is not None:
            held_out = (
                "the end of its one text" if manifest.holdout["tail"] else "one text and its duplicates"
            )
            logger.warning(
                "%s: %s is too small for `val_fraction` to split, so %s is held out",
                *(label, source.describe(), held_out),
            )


def tell_namesakes_apart(supplies: Iterable[Supply]) -> None:
    """A key holds a class's bare name, and two unrelated classes may share both that and a fingerprint."""
    alike: dict[tuple[str, str], list[TextSupply]] = defaultdict(list)
    texts = [supply for supply in supplies if isinstance(supply, TextSupply)]
    classes = Counter(kind.__name__ for kind in {type(supply.source) for supply in texts})
    for supply in texts:
        if classes[name := type(supply.source).__name__] > 1:
            alike[name, digest(supply.source.identity())].append(supply)
    for group in alike.values():
        for supply in group:
            supply.namesake = len({type(each.source) for each in group}) > 1


def _template_tokens(terms: Terms) -> dict[str, str | None]:
    """BOS and EOS where the chat template writes them, and so they count even if they aren't added."""
    tokenizer, settings = terms.tokenizer, terms.settings
    template = tokenizer.chat_template or "eos_token"  # The default one ends turns with EOS.
    roles = {
        "bos_token": (tokenizer.bos_token, settings.add_bos),
        "eos_token": (tokenizer.eos_token, settings.add_eos),
    }
    return {role: token for role, (token, added) in roles.items() if role in template and not added}
