"""Seeded random array programs, and all that a user could see of running one."""

import operator
import random
import warnings
from collections import Counter

import dask
import dask.array as da
import numpy as np
import zarr
from scipy import special

#: Shapes whose chunks are large enough for tiles, and small enough to be merged.
LARGE = [(300_017,), (700, 900), (40_000, 9), (5, 70_001), (30, 100, 130), (6, 20, 40, 70)]
SMALL = [(200,), (24, 31), (9, 12, 15), (4, 6, 5, 7)]
DTYPES = ["f8", "f8", "f4", "f4", "f2", "i8", "i4", "u2", "i1", "?", "c16"]

UNARY = [
    *(np.sqrt, np.exp, np.log, np.sin, np.tanh, np.isnan, np.floor, np.sign, np.cbrt, np.square),
    *(abs, operator.neg, operator.invert, special.erf, special.expit),
    *(lambda x: x**2, lambda x: x**0.5, lambda x: x**3, lambda x: x.round(1)),
    lambda x: x.clip(0, 2),
]
BINARY = [
    *3 * (operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.floordiv, operator.mod, operator.pow, operator.lt, operator.eq, operator.and_),
    *(np.maximum, np.hypot, np.arctan2, np.logical_or),
]
REDUCTIONS = [
    *2 * (da.sum, da.mean, da.nansum, da.nanmean, da.std, da.nanvar),
    *(da.max, da.min, da.nanmax, da.nanmin, da.any, da.all, da.prod),
]
SCALARS = [2, 0, -3, 0.5, 1e-3, 300, True, np.float32(1.5), np.int64(7), np.float64(0.1)]

#: The chunks that `watched` was given.
seen = Counter()


def watched(chunk):
    if chunk.size:
        seen[chunk.shape, np.nan_to_num(chunk + 0).tobytes()[:256]] += 1
    return chunk.copy()


class Writer:
    """Writes one program. The same seed gives the same program."""

    def __init__(self, seed, shapes):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.shape = self.random.choice(shapes)
        most = 2 if shapes is LARGE else 5
        cut = self.random.randrange(len(self.shape))
        self.chunks = tuple(
            -(-length // self.random.randint(1, most if axis == cut or most > 2 else 1))
            for axis, length in enumerate(self.shape)
        )
        self.arrays = [self.source(self.shape, self.chunks)]

    def source(self, shape, chunks):
        choose, dtype = self.random.choice, self.random.choice(DTYPES)
        how = choose(["held", "held", "fortran", "zarr", "random", "reversed"])
        if how == "random":
            return da.random.default_rng(self.random.randrange(99)).normal(
                size=shape, chunks=chunks
            )
        values = self.numbers.normal(1, 3, shape)
        if dtype[0] == "f" and self.random.random() < 0.5:
            odd = choose([[np.nan], [np.nan], [np.nan, np.inf, -np.inf, 0.0]])
            places = self.numbers.random(shape) < choose([1e-4, 0.3])
            values[places] = self.numbers.choice(odd, places.sum())
        values = (abs(values) if dtype[0] == "u" else values).astype(dtype)
        if how == "zarr":
            store = zarr.create_array({}, data=values, chunks=chunks, compressors=None)
            return da.from_array(store, chunks, name=False)
        x = da.from_array(values, chunks, name=False)
        if how == "fortran":
            x = x.map_blocks(np.asfortranarray)
        elif how == "reversed":
            x = x.map_blocks(np.flip)
        return x.persist(scheduler="sync")

    def other(self, x):
        """Something that broadcasts with `x`."""
        how = self.random.choice(["scalar", "earlier", "earlier", "new", "smaller", "reduced"])
        if how == "earlier":
            return self.random.choice([each for each in self.arrays if each.shape == x.shape])
        if how == "reduced":
            return self.reduced(x, keepdims=self.random.random() < 0.8)
        if how == "scalar" or not x.ndim:
            return self.random.choice(SCALARS)
        shape = [n if how == "new" or self.random.random() < 0.5 else 1 for n in x.shape]
        start = 0 if how == "new" else self.random.randrange(x.ndim)
        return self.source(shape[start:], tuple(map(min, x.chunksize, shape))[start:])

    def axes(self, x):
        return tuple(sorted(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))))

    def reduced(self, x, keepdims=None):
        reduction = self.random.choice(REDUCTIONS)
        options = {"keepdims": self.random.random() < 0.3 if keepdims is None else keepdims}
        if reduction in (da.sum, da.mean, da.nanmean) and self.random.random() < 0.2:
            options["dtype"] = self.random.choice(["f8", "f4"])
        return reduction(x, self.axes(x), **options)

    def index(self, length):
        start = self.random.randrange(length)
        stop = self.random.randint(start + 1, length)
        whole = slice(None)
        parts = [
            slice(start, start + 1),
            slice(start, None, 3),
            slice(1, None),
            slice(None, None, -1),
        ]
        return self.random.choice([whole, whole, start, *2 * [slice(start, stop)], *parts])

    def sliced(self, x):
        index = list(map(self.index, x.shape))
        if self.random.random() < 0.1:
            index.insert(self.random.randint(0, x.ndim), None)
        return x[tuple(index)]

    def moved(self, x):
        axis = self.random.randrange(x.ndim)
        return self.random.choice(
            [
                lambda: x.transpose(self.random.sample(range(x.ndim), x.ndim)),
                lambda: x.T,
                lambda: dask.optimize(x)[0],
                lambda: x.rechunk({axis: -(-x.shape[axis] // self.random.randint(1, 3))}),
                lambda: da.concatenate([x, x * 2], axis),
                lambda: da.stack([x, x + 1], axis),
                lambda: da.broadcast_to(x, (2, *x.shape)),
                lambda: da.roll(x, 1, axis),
                lambda: x.cumsum(axis),
                lambda: da.take(x, [0, x.shape[axis] - 1, 0], axis),
                lambda: x.map_overlap(watched, {axis: 1}, boundary="reflect", meta=x._meta),
                lambda: x.map_blocks(watched, meta=x._meta),
                lambda: x.map_blocks(watched, meta=x._meta),
            ]
        )()

    def step(self, x):
        choose = self.random.choice
        return choose(
            [
                *2 * [lambda: choose(UNARY)(x)],
                *3 * [lambda: choose(BINARY)(*self.random.sample([x, self.other(x)], 2))],
                lambda: da.where(x > 1, *self.random.sample([x, self.other(x)], 2)),
                lambda: x.astype(choose(DTYPES)),
                lambda: self.reduced(x),
                lambda: self.sliced(x),
                lambda: self.moved(x),
            ]
        )()

    def program(self):
        ending = self.random.choice(
            [[], [self.reduced], [self.sliced], [self.sliced, self.reduced]]
        )
        ending = self.random.sample(ending, len(ending))
        for step in self.random.randint(1, 8) * [self.step] + ending:
            try:
                x = step(self.random.choice(self.arrays[-1:] * 8 + self.arrays))
            except (TypeError, ValueError, OverflowError, IndexError, NotImplementedError):
                continue  # Dask refuses it as it is written.
            if isinstance(x, da.Array) and 0 < x.size < 3e6:
                self.arrays.append(x)
        return self.arrays[-1:] + self.random.sample(self.arrays, self.random.random() < 0.2)


def program(seed, shapes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Writer(seed, shapes).program()


def described(array):
    """Its type, layout and bits. NumPy does not fix a NaN's own bits."""
    canonical = np.where(np.isnan(array), np.nan, array) if array.dtype.kind in "fc" else array
    strides = [s for s, n in zip(array.strides, array.shape, strict=True) if n > 1]
    return type(array), array.dtype, array.shape, np.argsort(strides).tolist(), canonical.tobytes()


def outcome(arrays, *, persist=False, scheduler="sync"):
    """The results, the chunks that the user's function saw, and the warnings."""
    seen.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # of other tests' garbage, at any time
        try:
            if persist:
                arrays = dask.persist(*arrays, scheduler=scheduler)
            results = list(map(described, dask.compute(*arrays, scheduler=scheduler)))
        except (ValueError, TypeError, OverflowError) as error:
            return repr(error), None, set()
    return results, dict(seen), {str(each.message) for each in caught}
