"""The replies that the placement benchmarks and the simulation ask for, and when."""

import math
from itertools import islice
from random import Random

SHORT, LONG, SHORT_SHARE = 8, 128, 0.6
MEAN_TOKENS = SHORT * SHORT_SHARE + LONG * (1 - SHORT_SHARE)
LOAD = 0.6
"""The rate of arrivals, over that at which the fast worker could serve them one at a time."""
BURSTS = (4, 6, 10, 12)
"""From one worker's slots to half as many again as two have."""


def shuffled_gaps(count: int, rate: float, random: Random) -> list[float]:
    """Exact quantiles of the gaps between random arrivals, so that a short run is typical."""
    gaps = [-math.log(1 - (rank + 0.5) / count) / rate for rank in range(count)]
    random.shuffle(gaps)
    return gaps


def shuffled_lengths(count: int, random: Random) -> list[int]:
    lengths = [SHORT if rank < count * SHORT_SHARE else LONG for rank in range(count)]
    random.shuffle(lengths)
    return lengths


def bursts(seed: int, rate: float) -> list[tuple[float, list[int]]]:
    """The gap before each burst, and its replies' lengths. `rate` is in replies a second."""
    random = Random(seed)
    sizes = random.sample(BURSTS, len(BURSTS))
    gaps = [0.0, *shuffled_gaps(len(sizes) - 1, rate * len(sizes) / sum(sizes), random)]
    lengths = iter(shuffled_lengths(sum(sizes), random))
    return [(gap, list(islice(lengths, size))) for gap, size in zip(gaps, sizes, strict=True)]
