"""What a saved position depends on. A resume goes on if that is unchanged, and else names the change."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from lm_datamodules.batches.opened import OpenCurriculum
from lm_datamodules.decisions import log_text
from lm_datamodules.errors import ResumeError
from lm_datamodules.settings import StageSettings
from lm_datamodules.store.supply import store_key

# "tokenizer" and "seed"; "begun", the trained stages in order; "stages", what decides the rows of those and
# of the corpora mixed into them. Not compared: "order", the arguments of their `Order`; "sets", the
# validation rows of the corpora that have no stage; "outdated", the keys of the stores in use that an earlier
# release read wrongly; "decisions", the log as JSON text, if it has any; "about", descriptions for messages.
Identity = dict[str, Any]

_MEANINGS = {
    "eos_id": "the id of the EOS that ends its documents (`eos_token`)",
    "train.source.data": "the content of the source",
    "val.source.data": "the content of the validation source",
    "train.tokens": "the number of training tokens (`max_tokens`)",
    "val.tokens": "the number of validation tokens (`val_docs`)",
    "order_table": "the checksum of its order, which follows the documents' scores,",
    "has_source": "having a `source`",
}
# What format 1, which had none of these settings, stands for.
_FORMAT_1_STAGE = {"has_source": True, "warmup_seq_len": None, "warmup_tokens": None, "val_seq_len": None}
_UNORDERED = {"order_by": None}
_FORMAT_1_ORDER = {"version": 1}


def identity_of(curriculum: OpenCurriculum, epochs_begun: int | None = None) -> Identity:
    """What decides the batches of the first so many epochs, or of all. It holds plain values only."""
    by_stage, log = curriculum.schedule.by_stage, curriculum.decisions
    if log and epochs_begun is not None:  # A decision begins its stage.
        epochs_begun = max(epochs_begun, log[-1].epoch + 1)
    begun = [
        name for name, epochs in by_stage.items() if epochs_begun is None or epochs[0].index < epochs_begun
    ]
    drawn = dict.fromkeys(name for each in begun for name in curriculum.drawn_in(each))
    needing_ends = curriculum.needing_ends(begun)
    stages = {name: _as_drawn(curriculum, name, name in needing_ends) for name in drawn}
    for name in begun:
        stages[name] = stages.get(name, {}) | _as_trained(curriculum, curriculum.stages[name])
    identity = {
        "tokenizer": curriculum.tokenizer.fingerprint,
        "seed": curriculum.shared.seed,
        "begun": begun,
        "stages": stages,
        # A stage that has begun keeps all its batches, whatever is put after it.
        "order": curriculum.order.record(sum(len(by_stage[name]) for name in begun)),
        "sets": {
            name: _as_scored(curriculum, name)
            for name in curriculum.having("val")
            if name not in curriculum.stages
        },
        "outdated": outdated_stores(curriculum),
        "about": {
            "tokenizer": curriculum.tokenizer.name or "a loaded object",
            "sources": {name: ascii(curriculum.splits[name]["train"].description)[1:-1] for name in drawn},
            "corpora": [name for name in drawn if name not in curriculum.stages],
        },
    }
    plain: Identity = orjson.loads(orjson.dumps(identity, option=orjson.OPT_SERIALIZE_NUMPY))
    return plain | {"decisions": log_text(log)} if log else plain


def outdated_stores(curriculum: OpenCurriculum) -> list[str]:
    splits = (split for each in curriculum.splits.values() for split in each.values())
    return sorted({store_key(split.identity) for split in splits if split.is_outdated})


def stores_to_keep(saved: Identity) -> frozenset[str]:
    """The keys of the stores that a saved run needs as an earlier release filled them, right or wrong."""
    if "outdated" in saved:
        return frozenset(saved["outdated"])
    corpora = [*saved.get("stages", {}).values(), *saved.get("sets", {}).values()]
    return frozenset(
        store_key(each[split]) for each in corpora for split in ("train", "val") if split in each
    )


def order_of(saved: Identity) -> dict[str, Any]:
    return dict(saved.get("order", _FORMAT_1_ORDER))


def adjustable(identity: Identity, stage: str) -> dict[str, Any]:
    """The settings of a begun stage that `accept_changes` lets change."""
    return {setting: identity["stages"][stage][setting] for setting in ("mix", "tokens_per_epoch", "epochs")}


def check_resumable(saved: Identity, now: Identity, order_version: int | None = None) -> None:
    changes, version = describe_changes(saved, now), order_of(saved)["version"]
    if order_version not in (None, version):
        changes.append(f"`order_version` was {version} and is {order_version}")
    if not changes:
        return
    remedy, present = "Undo the change", saved["begun"][-1:]
    if any(name in now["begun"] and adjustable(saved, name) != adjustable(now, name) for name in present):
        remedy = (
            f"Set `accept_changes` to give stage '{present[0]}' its new shares, `tokens_per_epoch` or "
            "`epochs` from here on, and undo any other change"
        )
    raise ResumeError(
        f"Can't resume, because the batches would differ: {'; '.join(changes)}. {remedy}, or start a new run "
        "from the checkpoint's weights with `fit --init_from`. Stages that haven't begun may be edited "
        "freely."
    )


def describe_changes(before: Identity, now: Identity) -> list[str]:
    if before["tokenizer"] != now["tokenizer"]:
        # Every store changes with it, which would only bury the cause.
        return [
            f"the tokenizer changed ({before['about']['tokenizer']} then, {now['about']['tokenizer']} now)"
        ]
    changes, recounted = [], []
    if before["seed"] != now["seed"]:
        changes.append(f"`seed` was {before['seed']} and is {now['seed']}")
    if before["begun"] != now["begun"][: len(before["begun"])]:
        return [*changes, f"the stages trained were {before['begun']} and are {now['begun']}"]
    for name, stage in before["stages"].items():
        if (present := now["stages"].get(name)) is None:
            continue  # It is no longer mixed in, which the mixing stage's own settings show.
        stage = _FORMAT_1_STAGE | stage if "seq_len" in stage else stage
        stage, present = (_UNORDERED | each if "train" in each else each for each in (stage, present))
        # A stage that was only mixed in has fewer keys, and format 1 has no `eos_id` or `rows`.
        shared = [key for key in stage if key in present]
        differences = [each for key in shared for each in _differences(stage[key], present[key], key)]
        if len(differences) > 1:  # It follows from the others.
            differences = [each for each in differences if each[0] != "order_table"]
        content = [path for path, _, _ in differences if path.startswith("train.source")]
        where = f"in {'corpus' if name in now['about']['corpora'] else 'stage'} '{name}'"
        for path, old, new in differences:
            if content and path.startswith(("train.tokens", "val.")):
                continue  # These follow from the source.
            what = _MEANINGS.get(path) or f"`{path.removeprefix('train.').removeprefix('source.')}`"
            if path.startswith("rows."):
                recounted.append(
                    f"{where}, `max_passes` changes the rows of '{path[5:]}' from {old} to {new}"
                )
            elif path.endswith("source.data"):
                sources = before["about"]["sources"][name], now["about"]["sources"][name]
                changes.append(f"{where}, {what} changed ({sources[0]} then, {sources[1]} now)")
            else:
                changes.append(f"{where}, {what} was {old!r} and is {new!r}")
    return changes or recounted[:3]  # Most other changes alter the rows too.


def scores_alike(curriculum: OpenCurriculum, name: str, saved: Identity) -> bool:
    """Whether a corpus's validation set is cut into the same rows as when `saved` was taken."""
    if "val" not in curriculum.splits.get(name, ()):
        return False
    now = _as_scored(curriculum, name)
    if (then := saved.get("sets", {}).get(name)) is None:
        if "val" not in (then := saved["stages"].get(name, {})):
            return False
        then = then | {"seq_len": then.get("val_seq_len") or then["seq_len"][-1]}
    return all(then.get(key, now[key]) == now[key] for key in now)


def _as_drawn(curriculum: OpenCurriculum, name: str, needs_ends: bool) -> dict[str, Any]:
    corpus, train = curriculum.corpora[name], curriculum.splits[name]["train"]
    marks = {"eos_id": train.stream.eos_id} if needs_ends and train.stream.needs_eos else {}
    settings: dict[str, Any] = {
        "packing": corpus.packing,
        "shuffle": corpus.shuffle,
        "drop_last": corpus.drop_last,
    }
    if corpus.order_by:  # Another build of zlib may compress otherwise.
        settings |= corpus.ordering | {"order_table": curriculum.order_tables[name].checksum}
    return {"train": train.identity, **settings, **marks}


def _as_trained(curriculum: OpenCurriculum, stage: StageSettings) -> dict[str, Any]:
    validation, epochs = (
        curriculum.splits.get(stage.name, {}).get("val"),
        curriculum.schedule.by_stage[stage.name],
    )
    plain = ("tokens_per_epoch", "stride", "position_ids", "drop_last", "val_tokens", *_FORMAT_1_STAGE)
    weights = {name: list(map(float, values)) for name, values in stage.weights.items()}
    rows = Counter[str]()
    for draw in (draw for each in epochs for draw in each.draws):
        rows[draw.stream.corpus] += draw.rows
    return {
        "seq_len": stage.seq_lens[:1] if len(set(stage.seq_lens)) == 1 else stage.seq_lens,
        "epochs": None if curriculum.endless else len(stage.seq_lens),
        "mix": {name: values if len(values) > 1 else values[0] for name, values in weights.items()},
        # Forgetting compares losses from before and after the resume.
        "val": validation.identity if validation else {},
        "rows": rows,
        **{setting: getattr(stage, setting) for setting in plain},
    }


def _as_scored(curriculum: OpenCurriculum, name: str) -> dict[str, Any]:
    corpus, (seq_len, stage) = curriculum.corpora[name], curriculum.scoring[name]
    validation = curriculum.splits[name]["val"]
    needs_ends = stage.position_ids or corpus.packing != "concat"
    return {
        "val": validation.identity,
        "val_tokens": corpus.val_tokens,
        "seq_len": seq_len,
        "packing": corpus.packing,
        "position_ids": stage.position_ids,
        **({"eos_id": validation.stream.eos_id} if needs_ends and validation.stream.needs_eos else {}),
    }


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new
