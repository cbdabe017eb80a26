"""The rules by which a run's rows are chosen. A saved run keeps those that it began with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SamplingRules:
    """A new run has them all. `migrations` turns off those that came after a checkpoint's release.

    Attributes:
        one_position: A corpus has one reading position, and not one for each name, role and row length.
        one_packed_position: That also holds for packed rows of different lengths.
        carry_remainders: A stage with a source and fixed shares carries fractions of a row over too, and
            doesn't round each epoch by itself.
        even_bins: A run that reads part of a pass over an ordered corpus takes the same share of every bin,
            and not the first bins.
    """

    one_position: bool = True
    one_packed_position: bool = True
    carry_remainders: bool = True
    even_bins: bool = True
