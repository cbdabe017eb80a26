"""What a saved run fixes about its data, whatever the defaults and the held-out sets are by now."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lm_datamodules.cleaning.clean import Record
from lm_datamodules.decisions import LATEST_FORMAT
from lm_datamodules.migrations.settings import with_defaults_of
from lm_datamodules.sampling.rules import SamplingRules
from lm_datamodules.store.corpus import CorpusSources


@dataclass(frozen=True)
class SavedData:
    """A new run has the defaults.

    Attributes:
        stores: The keys of the stores that it needs as an earlier release filled them.
        defaults: The format of the release whose defaults it began with.
        left_out: What each corpus that has begun leaves out.
        rules: How its rows are chosen.
    """

    stores: frozenset[str] = frozenset()
    defaults: int = LATEST_FORMAT
    left_out: Mapping[str, Record] = field(default_factory=dict)
    rules: SamplingRules = field(default_factory=SamplingRules)

    @classmethod
    def of(cls, identity: Mapping[str, Any]) -> "SavedData":
        rules = SamplingRules(**identity["order"]["rules"])
        return cls(frozenset(identity["outdated"]), identity["defaults"], identity["left_out"], rules)

    def apply_to(self, corpus: CorpusSources) -> None:
        corpus.checkpoint_stores = self.stores
        corpus.settings = with_defaults_of(self.defaults, corpus.as_declared)
