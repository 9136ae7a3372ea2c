"""Random array expressions give plain Dask's type, dtype, shape and values, or its error."""

import operator
from random import Random

import dask.array as da
import numpy as np
import pytest

from tests.devices.acceleration.running import assert_same, run

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = ["?", "i1", "u1", "i4", "i8", "u8", "f4", "f8", "f8", "c16"]
NUMBERS = [0, 1, 2, -1, 300, 0.5, -2.5, np.float32(1.5), np.int8(3), np.nan, True]
UNARY = [operator.neg, abs, np.sign, np.square, np.sqrt, np.isnan, np.floor, np.conj, da.real]
BINARY = [
    *(
        getattr(operator, name)
        for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "eq"]
    ),
    *(operator.and_, operator.lshift, np.maximum, np.fmin, np.logical_or),
]
REDUCTIONS = ["sum", "max", "min", "mean", "var", "any", "argmax", "nansum", "nanmax", "nanmean"]


def leaf(random, shape):
    """Small multiples of a quarter add up exactly, so that no rounding flips a comparison."""
    dtype, size = np.dtype(random.choice(DTYPES)), int(np.prod(shape))
    values = np.array([random.randint(-12, 12) for _ in range(size)]).reshape(shape)
    values = (values / 4 if dtype.kind in "fc" else values).astype(dtype)
    if dtype.kind == "f" and size and random.random() < 0.3:
        values.flat[random.randrange(size)] = random.choice([np.nan, np.inf, -np.inf])
    return da.from_array(values, [random.randint((n + 1) // 2, n) or 1 for n in shape])


def step(random, x):
    axis = random.randrange(x.ndim) if x.ndim else None
    other = random.choice([leaf(random, x.shape[random.randrange(2) :]), random.choice(NUMBERS)])
    operands = random.sample([x, other], 2)
    steps = [
        lambda: random.choice(UNARY)(x),
        lambda: random.choice(BINARY)(*operands),
        lambda: random.choice(BINARY)(*operands),
        lambda: da.where(leaf(random, x.shape), *operands),
        lambda: x.astype(random.choice(DTYPES)),
        lambda: x.clip(*sorted(random.sample(NUMBERS, 2))),
    ]
    if axis is not None:
        n, before = x.shape[axis], (slice(None),) * axis
        steps += [
            lambda: x[*before, [random.randrange(-n, n) for _ in range(3)]],
            lambda: x[*before, random.choice([0, slice(None, None, -2), None])].T,
            lambda: da.concatenate([x, leaf(random, x.shape)], axis),
            lambda: x.cumsum(axis),
            lambda: da.tensordot(x, leaf(random, (n, 2)), ((axis,), (0,))),
        ]
    return random.choice(steps)()


def expression(random):
    x = leaf(random, [random.randint(1, 5) for _ in range(random.randint(1, 3))])
    for _ in range(random.randint(1, 4)):
        try:
            x = step(random, x)
        except (TypeError, ValueError, OverflowError):
            continue  # Dask has refused to build it
    if random.random() < 0.5:
        axis, keepdims = random.choice([None, *range(x.ndim)]), random.random() < 0.5
        x = getattr(da, random.choice(REDUCTIONS))(x, axis=axis, keepdims=keepdims)
    return x


def check(client, seed):
    """How many calls ran on the device."""
    x = expression(Random(seed))
    try:
        expected = x.compute(scheduler="sync")
    except Exception as error:
        with pytest.raises(type(error)):
            run(client, x)
        return 0
    done = run(client, x)
    assert_same(done.result, expected)
    return done.on_device


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (20, 40))])
def test_random_expressions_agree_with_plain_dask(client, first):
    assert sum(check(client, seed) for seed in range(first, first + 20)) > 20
