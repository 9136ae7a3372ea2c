"""Random arguments for each listed operation, with extreme values and odd options among them."""

import numpy as np

DTYPES = ["f8", "f4", "f2", "c16", "c8", "i8", "i4", "i1", "u8", "u1", "?"]
RANGES = ["ordinary", "wide", "special"]  # the last has NaN and infinity
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]
LANDMARKS = [0, 0.5, 1, 1.5, 2, 2.5, 3, 10, 20.25, 36, 88, 95, 171.5, 200, 710, 1000.5, 60000]


class Draw:
    """Arguments of one `dtype` and one of the `RANGES`. If not `odd`, with the usual options."""

    def __init__(self, seed, dtype, values, odd):
        self.random = np.random.default_rng(seed)
        self.dtype, self.values, self.odd = np.dtype(dtype), values, odd

    def one(self, *choices):
        return choices[self.random.integers(len(choices)) if self.odd else 0]

    def options(self, **choices):
        """Some of these keywords, each with one of its values."""
        given = (name for name in choices if self.odd and self.random.random() < 0.4)
        return {name: self.one(*choices[name]) for name in given}

    def shape(self, ndim=None):
        ndim = ndim or self.one(2, 2, 1, 3)
        return tuple(self.one(12, 12, 7, 4, 2, 1) for _ in range(ndim))

    def axis(self, x):
        return self.one(-1, *range(x.ndim), x.ndim)

    def array(self, shape=None, dtype=None, most=None):
        """Its values are up to the `most`-th power of the largest, so that their sums may fit."""
        shape, dtype = shape or self.shape(), np.dtype(dtype or self.dtype)
        if dtype.kind == "c":
            result = np.empty(shape, dtype)
            result.real, result.imag = (self.array(shape, result.real.dtype, most) for _ in "ri")
            return result
        if dtype.kind == "b":
            return self.random.random(shape) < 0.6
        if self.values == "ordinary":
            values = self.random.uniform(*self.one((0.1, 0.9), (-3, 3)), shape)
            values = np.abs(values) if dtype.kind == "u" else values
            return (values if dtype.kind == "f" else (values * 9).astype(int) + 1).astype(dtype)
        if dtype.kind != "f":
            top, bottom = np.iinfo(dtype).max, np.iinfo(dtype).min
            pool = [*range(max(bottom, -3), 9), top, top - 1, top // 2, bottom, bottom + 1]
            return self.random.choice(np.array(pool, dtype), shape)
        top, most = float(np.finfo(dtype).max), most or self.one(0.05, 0.3)
        pool = [*LANDMARKS, *(top ** (most * power) for power in (1, 0.6, 0.3, -0.3, -0.6, -0.9))]
        pool += [*self.random.uniform(0, 1, 8), *np.exp(self.random.uniform(-9, 9, 8))]
        pool = [value for value in pool if value <= top**most]
        values = self.random.choice(pool, shape) * self.random.choice([-1, 1, 1], shape)
        if self.values == "special":
            special = self.one([np.nan, np.inf, -np.inf], [np.nan], [np.inf, -np.inf])
            chosen = self.random.random(shape) < self.one(0.1, 0.02, 0.7)
            values[chosen] = self.random.choice(special, shape)[chosen]
        return values.astype(dtype)

    def elements(self):
        """Also of a size that the rules against huge values let through."""
        return self.array((40, 50), most=self.one(1, 1, 0.45, 0.05, 0.006))

    def operand(self):
        scalars = 0, 2, -1, 300, 2**63, 0.5, -2.5, 1e300, np.nan, np.inf, True, 1j
        scalar = self.one(*scalars, np.float32(1.5), np.int8(-3), np.uint64(5), np.array(2.0))
        other = self.array((50,), self.one(*DTYPES), most=1)
        return self.one(self.elements(), self.elements(), other, scalar)

    def matrix(self, shift=4):
        """Well conditioned, as rounding decides otherwise, or exactly singular."""
        n, values, self.values = self.one(12, 3, 1), self.values, "ordinary"
        matrix = self.array((n, n)) + (shift * n * np.eye(n)).astype(self.dtype)
        self.values = values
        if values == "special" and self.dtype.kind in "fc":
            matrix[0, -1] = np.nan
        return self.one(matrix, matrix, matrix * np.array(False), np.stack([matrix] * 2))


GENERATORS = {}


def generates(names):
    return lambda function: GENERATORS.update(dict.fromkeys(names.split(), function))


def arguments_for(operation, draw):
    """The positional arguments and the keywords of one call."""
    module, _, name = operation.name.partition(":")
    family = module.rpartition(".")[2]
    generator = GENERATORS.get(f"{family}.{name}") or GENERATORS.get(name)
    if generator is None:
        assert isinstance(operation.on_host, np.ufunc), f"{operation.name} has no generator"
        operands = [draw.elements(), *(draw.operand() for _ in range(operation.on_host.nin - 1))]
        return operands[:: draw.one(1, -1)], draw.options(dtype=[None] * 6 + ["f8", "f4"])
    *args, kwargs = generator(draw, name)
    return args, kwargs


@generates("where")
def _(d, name):
    return d.one(d.array((40, 50), "?"), d.elements()), d.operand(), d.operand(), {}


@generates("clip")
def _(d, name):
    return d.elements(), d.one(0, None, d.operand()), d.one(2, None, d.operand()), {}


@generates("angle")
def _(d, name):
    return d.elements(), d.options(deg=[True])


@generates("around round")
def _(d, name):
    return d.elements(), d.one(0, 1, 3, -1, 20, 400, -400), {}


@generates("nan_to_num")
def _(d, name):
    return d.elements(), d.options(nan=[1.5, np.inf], posinf=[7, 1e300], neginf=[-7], copy=[False])


@generates(
    "sum prod mean all any max min nanmax nanmin nansum nanprod argmax argmin median nanargmax "
    "nanargmin nanmedian"
)
def _(d, name):
    x = d.array(most=0.005 if "prod" in name else 0.3)
    options = {"axis": [None, d.axis(x), d.axis(x), (0, -1), ()], "keepdims": [True]}
    if name.endswith(("sum", "prod", "mean")):
        options["dtype"] = ["f8", "f4", "i8", "u1", "?", "c16"]
    return x, d.options(**options)


@generates("cumsum cumprod nancumsum nancumprod")
def _(d, name):
    x = d.array(most=0.005 if "prod" in name else 0.3)
    return x, d.options(axis=[None, d.axis(x)], dtype=["f8", "i8", "u1", "?"])


@generates("sort")
def _(d, name):
    x = d.array(most=1)
    return x, d.options(axis=[None, d.axis(x)], kind=["stable", "heapsort"])


@generates("dot matmul outer tensordot einsum")
def _(d, name):
    x = d.array()
    shape = x.shape[-1:] + d.one((5,), (), (1,))
    y = d.one(d.array(shape), d.array(shape, d.one(*DTYPES)), d.array())
    if name == "einsum":
        spec = d.one("...j,jk->...k", "ij,jk", "ij,j", "ii,ij->j", "ij,kl->", "...,...")
        return spec, x, y, d.options(optimize=[True], dtype=["f8"])
    return (x, y, d.one(1, 0, 2, ((-1,), (0,))), {}) if name == "tensordot" else (x, y, {})


@generates("fft ifft rfft irfft dct dst idct idst")
def _(d, name):
    x = d.array()
    if name == "irfft" and d.values == "ordinary" and d.dtype.kind == "f" and x.shape[-1] > 1:
        x = np.fft.rfft(x)
    options = {"n": [1, 2, 5, 16, 0, -1], "axis": [d.axis(x)], "norm": ["ortho", "forward"]}
    if "fft" not in name:
        options |= {"type": [1, 2, 3, 4], "orthogonalize": [True, False]}
    return x, d.options(**options)


@generates("fft2 fftn ifft2 ifftn rfft2 rfftn dctn dstn idctn idstn")
def _(d, name):
    sizes = [(-1, 5), (4, -1), (3, 16), (1, 1), (5,), (0, 2), (None, 4)]
    axes = [(0, 1), (1, 0), (-1,), (0,), (0, 0), (), (0, -1)]
    options = {"s": sizes, "axes": axes, "norm": ["ortho", "forward"]}
    return d.array(), d.options(**options, **({} if "fft" in name else {"type": [1, 2, 3]}))


@generates("cholesky")
def _(d, name):
    matrix = d.matrix()
    return d.one(matrix @ matrix.conj().swapaxes(-1, -2), matrix), d.options(upper=[True])


@generates("inv")
def _(d, name):
    return d.matrix(), {}


@generates("qr")
def _(d, name):
    matrix = d.matrix()
    return d.one(matrix, matrix[..., :2], matrix[..., :2, :]), d.options(mode=["r", "complete"])


@generates("svd")
def _(d, name):
    return d.matrix()[..., : d.one(None, 2)], True, d.one(False, False, True), {}


@generates("lu")
def _(d, name):
    matrix = d.matrix()[..., :: d.one(1, -1), : d.one(None, 2)]
    return matrix, d.options(permute_l=[True], check_finite=[False])


@generates("solve solve_triangular")
def _(d, name):
    matrix = d.matrix()
    options = {"lower": [True], "trans": [1, "C", 2], "unit_diagonal": [True]}
    right = d.array(matrix.shape[-1:] + d.one((3,), ()), d.one(d.dtype, d.dtype, "f8", "c16"))
    return matrix, right, d.options(**options if name != "solve" else {})


def edges(d, **more):
    return d.options(mode=MODES, cval=[1.5, -1, 300], **more)


def origins(d):
    return {"origin": [1, -1, (0, 1)], "axes": [(0,), (1, 0)]}


@generates("ndimage.convolve ndimage.correlate")
def _(d, name):
    x = d.array()
    weights = d.array(tuple(d.one(3, 2, 1, 15) for _ in x.shape), d.one("f8", "f4", "i8"))
    return x, weights, edges(d, origin=[1, -1], output=["f4", "i4"])


@generates("convolve1d correlate1d")
def _(d, name):
    x = d.array()
    weights = d.array((d.one(3, 2, 1, 31),), d.one("f8", "i8"))
    return x, weights, edges(d, axis=[d.axis(x)], origin=[1, -1])


@generates("gaussian_filter gaussian_filter1d gaussian_gradient_magnitude gaussian_laplace")
def _(d, name):
    x = d.array()
    options = {"truncate": [0.1, 2.0], "radius": [0, 1, 3]}
    if name.startswith("gaussian_filter"):
        options["order"] = [1, 2, 3, (0, 1)]
    options |= {"axis": [d.axis(x)]} if name.endswith("1d") else {"axes": [(0,), (1, 0)]}
    return x, d.one(1.0, 0.1, 0, 6, -1, (0.1, 1), (0, 2)), edges(d, **options)


@generates("laplace prewitt sobel")
def _(d, name):
    x = d.array()
    return x, edges(d, **{"axes": [(0,)]} if name == "laplace" else {"axis": [d.axis(x)]})


@generates("maximum_filter1d minimum_filter1d uniform_filter1d")
def _(d, name):
    x = d.array()
    return x, d.one(3, 2, 1, 0, 30), edges(d, axis=[d.axis(x)], origin=[1, -1])


@generates(
    "uniform_filter maximum_filter minimum_filter median_filter percentile_filter rank_filter "
    "grey_closing grey_dilation grey_erosion grey_opening morphological_gradient"
)
def _(d, name):
    x = d.array()
    window = {"size": d.one(3, 2, 1, (1, 4), (5, 2))}
    if name != "uniform_filter":
        sides = tuple(d.one(3, 2, 1) for _ in x.shape)
        window = d.one(window, {"footprint": d.array(sides, "?")})
        if name.startswith(("grey", "morph")):
            window = d.one(window, window, {"structure": d.array(sides, "f8")})
    rank = {"percentile_filter": [d.one(30, 0, 100, -20, 99.9)], "rank_filter": [d.one(1, 0, -2)]}
    return x, *rank.get(name, []), window | edges(d, **origins(d))


@generates("binary_closing binary_dilation binary_erosion binary_opening")
def _(d, name):
    """SciPy itself reads out of bounds if a structure overhangs its origin or the image."""
    x = d.array((12, 7, 5)[: d.one(2, 2, 1, 3)])
    sides = tuple(d.one(3, 2, 1) for _ in x.shape)
    options = {"iterations": [2, 3], "border_value": [1], "brute_force": [True]}
    options |= {"origin": [1, -1]} if min(sides) == 3 else {}
    return x, d.options(structure=[d.array(sides, "?")], mask=[d.array(x.shape, "?")], **options)


@generates("convolve correlate convolve2d correlate2d fftconvolve oaconvolve")
def _(d, name):
    x = d.array(d.shape(2 if name.endswith("2d") else None))
    kernel = d.array(tuple(d.one(3, 2, 1, 14) for _ in x.shape), d.one(d.dtype, "f8", "i8"))
    options = {"mode": ["same", "valid"]}
    if name.endswith("2d"):
        options |= {"boundary": ["wrap", "symm"], "fillvalue": [1.5]}
    elif name in ("convolve", "correlate"):
        options["method"] = ["direct", "fft"]
    else:
        options["axes"] = [0, (-1,)]
    return x, kernel, d.options(**options)


@generates("detrend")
def _(d, name):
    x = d.array()
    return x, d.options(axis=[d.axis(x)], type=["constant"], bp=[3, [2, 4]])


@generates("hilbert")
def _(d, name):
    x = d.array()
    return x, d.options(N=[1, 5, 16], axis=[d.axis(x)])


@generates("resample_poly")
def _(d, name):
    x = d.array()
    options = {"window": ["hann", ("kaiser", 8)], "padtype": ["mean", "line"], "cval": [1.5]}
    return x, d.one(2, 1, 3, 4), d.one(3, 1, 2), d.options(axis=[d.axis(x)], **options)


@generates("savgol_filter")
def _(d, name):
    x = d.array()
    options = {
        "deriv": [1, 2, 4],
        "delta": [0.5],
        "mode": ["mirror", "nearest", "wrap", "constant"],
    }
    return x, d.one(5, 4, 3, 1), d.one(2, 0, 1), d.options(axis=[d.axis(x)], cval=[2], **options)


@generates("concatenate hstack stack vstack")
def _(d, name):
    x = d.array(most=1)
    other = d.one(d.array(x.shape), d.array(x.shape, d.one(*DTYPES)), d.array())
    options = {"axis": [d.axis(x), None]} if name in ("concatenate", "stack") else {}
    return [x, other], d.options(dtype=["f4", "i4"], casting=["unsafe"], **options)


@generates("copy empty_like ones_like zeros_like full_like")
def _(d, name):
    fill = [d.one(1, -1, 300, 2.5, np.nan, 1e300, 1j)] if name == "full_like" else []
    options = {} if name == "copy" else {"dtype": DTYPES, "shape": [(2, 3), 4, (0,)]}
    return d.array(most=1), *fill, d.options(order=["C", "F", "K"], **options)


@generates("tril triu")
def _(d, name):
    return d.array(most=1), d.options(k=[1, -2, 50, -50])


@generates("take")
def _(d, name):
    x = d.array(most=1)
    indices = d.one(np.array([0, -1]), np.array([[3], [0]]), 0, np.array([40]), np.array([True]))
    return x, indices, d.options(axis=[d.axis(x)], mode=["clip", "wrap"])


@generates("imag real ravel squeeze transpose")
def _(d, name):
    options = {"squeeze": {"axis": [0, -1]}, "transpose": {"axes": [(1, 0), (0, 0), (-1, 0, 1)]}}
    return d.array(most=1), d.options(**options.get(name, {}))


@generates("broadcast_to expand_dims moveaxis reshape swapaxes sliding_window_view")
def _(d, name):
    x = d.array(most=1)
    given = {
        "broadcast_to": [d.one((2, *x.shape), (12, 12), (0, *x.shape), x.shape[1:])],
        "expand_dims": [d.one(1, -1, (0, 2), 9)],
        "reshape": [d.one((-1, 1), -1, (2, -1), (5, 5), (-2, 1))],
        "sliding_window_view": [d.one(2, 1, 0, 30, (2, 2)), d.one(0, None, -1, (0, 0))],
    }
    return x, *given.get(name, [d.axis(x), d.one(0, d.axis(x))]), {}


@generates("move_sum move_mean move_var move_std move_min move_max")
def _(d, name):
    x = d.array()
    options = {"min_count": [1, 2, 0, 40], "axis": [d.axis(x)]}
    return x, d.one(5, 1, 2, 7, 12), d.options(**options, ddof=[1, 3] if "var" in name else [0])
