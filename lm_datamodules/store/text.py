"""Text as a supply: which stores a source fills, and their keys."""

import logging
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from lm_datamodules.documents import Chat, Remark, Skipped
from lm_datamodules.errors import LMDataWarning, SourceError, StoreError, printable
from lm_datamodules.files.memo import Memo, digest
from lm_datamodules.sources.base import Source, parses_special_tokens, qualified_name, with_scores
from lm_datamodules.sources.records import Score
from lm_datamodules.store.build import Target, build, is_ready
from lm_datamodules.store.folders import Cache, Folder, RemoteFolder
from lm_datamodules.store.manifest import Manifest, Need, load_manifest
from lm_datamodules.store.outdated import READING, Inspector, is_current
from lm_datamodules.store.parts import SAMPLED, TRAIN, VAL, Holdout, checked_documents, decide_holdout, route
from lm_datamodules.store.piece import Encoder
from lm_datamodules.store.reader import Store, fetch
from lm_datamodules.store.supply import Split, SplitName, Supply, Terms
from lm_datamodules.tokenization.parsing import ParsingTokenizer

logger = logging.getLogger("lm_datamodules")


class _Choice(NamedTuple):
    """`fault` is what an earlier release got wrong in the usual stores. `is_kept` if they are used anyway."""

    targets: dict[str, Target]
    fault: str | None = None
    is_kept: bool = False


class TextSupply(Supply):
    """With `namesake`, another class of its class's name is in use too, so its module joins its key."""

    def __init__(self, source: Source, cache: Cache) -> None:
        self.source, self._cache, self.namesake = source, cache, False

    def prepare(self, terms: Terms, executor: Executor | None, local_copy: bool) -> None:
        cache, name = terms.cache, terms.settings.name
        targets, fault, is_kept = self._choose(terms, *dict.fromkeys([cache.stores, cache.mirror]))
        if is_kept:
            _require_whole(targets, cache.stores)
            logger.warning(
                "%s: going on with the tokens that the checkpoint was trained on, though an earlier release "
                "misread %s: %s. A new run gets corrected ones",
                *(terms.settings.label, self.source.describe(), fault),
            )
        elif fault and load_manifest(cache.stores / targets[TRAIN].key) is None:
            logger.warning(
                "%s: tokenizing %s again, because an earlier release misread it: %s. The old store stays in "
                "%s, for the checkpoints that were trained on it",
                terms.settings.label,
                *(self.source.describe(), fault, cache.stores / self._targets(terms)[TRAIN].key),
            )
        label = name if terms.split == "train" else f"{name} ({terms.split})"
        build(self.source, self._encoder(terms), terms.val_fraction, targets, cache.stores, executor, label)
        for target in targets.values():
            folder, mirror = cache.stores / target.key, cache.mirror / target.key
            if isinstance(folder, RemoteFolder) and local_copy and not is_ready(mirror, target.need):
                fetch(folder, mirror, target.need)
        if manifest := load_manifest(cache.stores / targets[TRAIN].key):
            self._report(manifest, terms.settings.label)
            if not is_kept and self._targets(terms)[TRAIN].key in terms.kept and is_current(manifest):
                self._warn_if_corrected(terms, cache.stores / targets[TRAIN].key, manifest)

    def open(self, terms: Terms) -> dict[SplitName, Split]:
        splits: dict[SplitName, Split] = {}
        targets, _, is_kept = self._choose(terms, terms.cache.mirror)
        # An identity stands for the source and the settings, whichever folder holds their tokens.
        for side, asked in self._targets(terms).items():
            store = Store(terms.cache.mirror / targets[side].key, asked.need)
            split = terms.opened(store.stream, asked.recipe, self.source.describe(), store)
            splits["val" if side == VAL else terms.split] = replace(split, is_outdated=is_kept)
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

    def training_scores(self, terms: Terms, split: Split, column: str) -> Iterator[float]:
        """Reads the records again. The store's hashes show that they are the same ones."""
        assert split.store is not None
        holdout, tokenizer = Holdout(**split.store.manifest.holdout), terms.tokenizer
        hashes = (each for part in split.store.columns("hash") for each in map(int, part))
        left, score = split.store.documents, math.nan
        for reader in with_scores(self.source, column).readers():
            with closing(checked_documents(reader, tokenizer, self.source.on_error == "skip")) as documents:
                for item in route(documents, holdout, tokenizer):
                    if isinstance(item, Score):
                        score = item.value
                    elif not isinstance(item, Skipped) and item[0] == TRAIN and (entry := item[1][2]):
                        # A long document that `max_tokens` cuts may have no hash yet.
                        if next(hashes, entry.hash) != entry.hash:
                            raise self._changed(f"{printable(entry.origin)}, line {entry.line}, is", split)
                        yield score
                        if not (left := left - 1):
                            return
        raise self._changed(f"{self.source.describe()} ends sooner, so it is", split)

    def _changed(self, subject: str, split: Split) -> SourceError:
        remedy = "Change the fingerprint or `cache_key` whenever the data changes"
        if split.is_outdated:
            remedy = "An earlier release misread the source, so start a new run with `fit --init_from`"
        return SourceError(f"{subject} not what was tokenized, and its scores don't fit the store. {remedy}.")

    def _encoder(self, terms: Terms) -> Encoder:
        tokenizer, settings = terms.tokenizer, terms.settings
        bos_id = tokenizer.bos_id if settings.add_bos else None
        eos_id = tokenizer.eos_id if settings.add_eos else None
        return Encoder(
            ParsingTokenizer(tokenizer) if parses_special_tokens(self.source) else tokenizer, bos_id, eos_id
        )

    def _choose(self, terms: Terms, *roots: Folder) -> _Choice:
        """The stores to use. Both sides go together, so that they hold out by one rule."""
        asked = self._targets(terms)
        corrected = {side: replace(each, recipe=each.recipe | READING) for side, each in asked.items()}
        keys = [target.key for target in asked.values()]
        for root in roots:
            folders = {side: root / target.key for side, target in asked.items()}
            try:
                fault = self._inspector(terms).fault_in(folders, keys)
            except SourceError as error:
                warnings.warn(
                    f"{terms.settings.label}: an earlier release stored {self.source.describe()}, and may "
                    f"have misread it. Its tokens are used unchecked, since it can't be read now: {error}",
                    LMDataWarning,
                    stacklevel=1,
                )
                return _Choice(asked)
            if fault:
                is_kept = not terms.kept.isdisjoint(keys)
                return _Choice(asked if is_kept else corrected, fault, is_kept)
        first, second = (roots[0] / each[TRAIN].key for each in (asked, corrected))
        has_replaced_it = load_manifest(first) is None and load_manifest(second) is not None
        return _Choice(corrected if has_replaced_it else asked)

    def _inspector(self, terms: Terms) -> Inspector:
        return Inspector(
            self.source, self._encoder(terms), terms.val_fraction, Memo(terms.cache.local / "inputs")
        )

    def _warn_if_corrected(self, terms: Terms, folder: Folder, manifest: Manifest) -> None:
        if self._inspector(terms).might_have_differed(folder, manifest):
            logger.warning(
                "%s: the checkpoint was trained on an earlier release's store of %s, which is not in this "
                "cache. If that release misread it, the tokens or their loss masks differ from here on. For "
                "an exact resume, point `cache_dir` at the cache that the run used",
                *(terms.settings.label, self.source.describe()),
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
                **READING,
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
        for text, count in manifest.remarks.items():
            if text.startswith(Remark.MILD) and not text.startswith(SAMPLED):
                note = text.removeprefix(Remark.MILD)
                logger.info("%s: in %s record(s) of %s, %s", label, f"{count:,}", source.describe(), note)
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


def _require_whole(targets: dict[str, Target], stores: Folder) -> None:
    for target in targets.values():
        if not is_ready(stores / target.key, target.need):
            raise StoreError(
                f"The checkpoint was trained on {stores / target.key}, which is damaged or holds too few "
                "tokens. An earlier release misread its source, so this one can't add to it. Restore it, or "
                "start a new run from the checkpoint's weights with `--init_from`."
            )


def _template_tokens(terms: Terms) -> dict[str, str | None]:
    """BOS and EOS where the chat template writes them, and so they count even if they aren't added."""
    tokenizer, settings = terms.tokenizer, terms.settings
    template = tokenizer.chat_template or "eos_token"  # The default one ends turns with EOS.
    roles = {
        "bos_token": (tokenizer.bos_token, settings.add_bos),
        "eos_token": (tokenizer.eos_token, settings.add_eos),
    }
    return {role: token for role, (token, added) in roles.items() if role in template and not added}
