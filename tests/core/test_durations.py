import pytest

from dask_hybrid.core.durations import (
    MOST_SIGNATURES,
    OOM_MEMORY,
    Durations,
    Hardware,
    Signature,
)

MODEL, GPU = Signature("blur", ("blur:0",)), Hardware("gpu")


def curve_of(*samples, **options):
    durations = Durations()
    for nbytes, seconds in samples:
        durations.record(MODEL, GPU, nbytes, seconds, **options)
    return durations.find(MODEL, GPU)


@pytest.mark.parametrize("nbytes", [1e3, 3e7, 1e10])
def test_two_sizes_give_a_fixed_and_a_proportional_cost(nbytes):
    curve = curve_of(*[(size, 0.05 + size * 1e-9) for size in (1e6, 1e9)])
    assert curve.predict(nbytes) == pytest.approx(0.05 + nbytes * 1e-9)


def test_noise_cannot_make_a_prediction_negative():
    assert curve_of((1e6, 0.2), (2.1e6, 0.1)).predict(1e9) > 0
    assert curve_of((1e6, 0.01), (2.1e6, 1.0)).predict(10) > 0


def test_a_straggler_barely_moves_the_estimate_and_a_lasting_change_replaces_it():
    assert curve_of(*[(0, 1.0)] * 8, (0, 100.0)).predict(0) < 1.2
    assert curve_of(*[(0, 1.0)] * 50, *[(0, 20.0)] * 9).predict(0) == 20


def test_an_overflow_bars_larger_sizes_until_it_is_old():
    curve = curve_of((1e6, 0.1))
    for _ in range(3):
        curve.overflowed(2**30, clock=5)
    assert [curve.too_large(size, 6) for size in (20, 21, 25)] == [False, True, True]
    assert not curve.too_large(21, 5 + OOM_MEMORY)


def test_one_overflow_is_taken_for_an_accident():
    curve = curve_of((1e6, 0.1))
    barred = []
    for _ in range(3):
        curve.overflowed(2**30, clock=0)
        barred.append(curve.too_large(21, 0))
    assert barred == [False, False, True]


def test_only_the_models_used_most_recently_are_kept():
    durations = Durations()
    for i in range(MOST_SIGNATURES + 50):
        durations.record(Signature(str(i), ("f:0",)), GPU, 0, 1.0)
        durations.record(MODEL, GPU, 0, 1.0)
    assert len(durations.curves) == len(durations.changed) == MOST_SIGNATURES
    assert durations.find(MODEL, GPU)
