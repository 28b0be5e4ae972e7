"""The replay benchmark's correction for a drifting machine speed."""

import math
import random
from statistics import median

import pytest
from replay import fit_durations

DURATIONS = {"light": 10_000_000, "medium": 11_000_000, "heavy": 25_000_000}


def generate_samples(seed):
    """The machine slows down by 35%, and `heavy` runs more often in the slower second half."""
    generator, samples = random.Random(seed), []
    for index in range(600):
        slowdown = index / 2000 + 0.05 * math.sin(index / 20)
        (kind,) = generator.choices(list(DURATIONS), [3, 3, 1 if index < 300 else 6])
        samples.append((kind, DURATIONS[kind] * math.exp(slowdown + generator.gauss(0, 0.02))))
    return samples


def compute_ratio_error(durations):
    scales = [durations[kind] / expected for kind, expected in DURATIONS.items()]
    return max(scales) / min(scales) - 1


@pytest.mark.parametrize("seed", range(3))
def test_fit_recovers_ratios_under_drift(seed):
    samples = generate_samples(seed)
    plain_medians = {
        kind: median(duration for each, duration in samples if each == kind) for kind in DURATIONS
    }
    assert compute_ratio_error(fit_durations(samples)) < 0.01
    assert compute_ratio_error(plain_medians) > 0.03
