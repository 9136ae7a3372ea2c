"""A formula of elementwise calls as one CUDA kernel, which reads each input once.

`execution` asks for one for each formula that the array rewrites made. The calls are made on
`_Term`s, which write down C in place of computing. NumPy itself chooses every dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_hybrid.core.graph.fused import Program, run_calls
from dask_hybrid.devices.acceleration import rules
from dask_hybrid.devices.acceleration.rules import Refused
from dask_hybrid.devices.arrays import DeviceArray

_MOST_ARRAYS = 24  # A kernel's arguments must fit in 4 kB.
_TYPES = {"b1": "bool", "f4": "float", "f8": "double"} | {
    f"{kind}{size}": f"{sign} {name}"
    for kind, sign in (("i", "signed"), ("u", "unsigned"))
    for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))
}

# The C of each function, by the kind of dtype that NumPy computes in. Whatever needs a rule that
# looks at the values is left out, and its formula is run call by call.
_ANY = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "maximum": "{0} != {0} || {0} > {1} ? {0} : {1}",
    "minimum": "{0} != {0} || {0} < {1} ? {0} : {1}",
    "fmax": "{1} != {1} || {0} > {1} ? {0} : {1}",
    "fmin": "{1} != {1} || {0} < {1} ? {0} : {1}",
    "isnan": "{0} != {0}",
    "positive": "{0}",
    "where": "{0} ? {1} : {2}",
}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_ARITHMETIC = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "square": "{0} * {0}",
    "negative": "-{0}",
}
_SIGN = {"sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)"}
# C lets only unsigned integers wrap around.
_WRAPPING = {name: c.replace("{0}", "(unsigned long long){0}") for name, c in _ARITHMETIC.items()}
_INTEGERS = _ANY | _BITS | _SIGN | _WRAPPING
_INTEGERS |= {"invert": "~{0}", "absolute": "{0} < 0 ? -(unsigned long long){0} : {0}"}
_NAMED_ALIKE = """cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor isfinite isinf log log10
    log1p log2 rint signbit sin sinh sqrt tan tanh trunc""".split()  # noqa: SIM905
_FLOATS = _ANY | _ARITHMETIC | _SIGN | {name: name + "({0})" for name in _NAMED_ALIKE}
_FLOATS |= {f"arc{x}{h}": f"a{x}{h}({{0}})" for x in ("cos", "sin", "tan") for h in ("", "h")}
_FLOATS |= dict.fromkeys(("deg2rad", "radians"), f"{{0}} * {math.pi / 180}")
_FLOATS |= dict.fromkeys(("rad2deg", "degrees"), f"{{0}} * {180 / math.pi}")
_FLOATS |= {
    "absolute": "fabs({0})",
    "arctan2": "atan2({0}, {1})",
    "copysign": "copysign({0}, {1})",
    "divide": "{0} / {1}",
    "expit": "1 / (1 + exp(-{0}))",
    "fmod": "fmod({0}, {1})",
    "ndtr": "normcdf({0})",
    "power": "pow({0}, {1})",
    "reciprocal": "1 / {0}",
}
_BOOLEANS = _ANY | _BITS | {name.replace("bitwise", "logical"): c for name, c in _BITS.items()}
_BOOLEANS |= dict.fromkeys(("invert", "logical_not"), "!{0}")
_C = {"b": _BOOLEANS, "i": _INTEGERS, "u": _INTEGERS, "f": _FLOATS}


class Kernel:
    """The elementwise calls at the start of `program`, for inputs like these. It may be `Refused`.

    It is a function of `arrays`. Calling it computes on the host.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self._calls = program.calls[: program.elementwise]
        self._values = program.values(inputs)
        self._slots = [slot for slot, value in enumerate(self._values) if _is_array(value)]
        self.arrays = [self._values[slot] for slot in self._slots]
        self.__name__ = ", ".join(dict.fromkeys(funcname(call[0]) for call in self._calls))
        if not 0 < len(self.arrays) <= _MOST_ARRAYS or not all(map(_is_usual, self._values)):
            raise Refused("its operands are not a kernel's")
        self._parameters: list[str] = []
        self._scalars: list[Any] = []
        self._lines: list[str] = []
        terms = [self._parameter(np.ones(1, array.dtype)) for array in self.arrays]
        for slot in self._slots:
            self._values[slot] = None
        try:
            with np.errstate(all="ignore"):
                result = self(*terms)
        except Exception as error:  # Call by call, it will be raised in NumPy's words.
            raise Refused("it fails") from error
        if not isinstance(result, _Term):
            raise Refused("it gives no array")
        self._lines.append(f"result = {result.name};")
        self._result = f"{result.dtype.name} result"

    def __call__(self, *arrays: Any) -> Any:
        values = list(self._values)
        for slot, array in zip(self._slots, arrays, strict=True):
            values[slot] = array
        run_calls(self._calls, values)
        return values[self._calls[-1][3]]

    def launch(self, *arrays: Any) -> Any:
        """The result for CuPy's arrays, or for those of an emulated GPU."""
        if isinstance(arrays[0], np.ndarray):
            with np.errstate(all="ignore"):
                return self(*arrays)
        kernel = _compiled(", ".join(self._parameters), self._result, "\n".join(self._lines))
        return kernel(*arrays, *self._scalars)

    def _parameter(self, sample: Any) -> _Term:
        term = _Term(self, f"given{len(self._parameters)}", sample)
        self._parameters.append(f"{term.dtype.name} {term.name}")
        return term

    def cast(self, operand: Any, dtype: np.dtype) -> _Term:
        """Scalars are arguments, so that other values need no other kernel."""
        if not isinstance(operand, _Term):
            self._scalars.append(np.asarray(operand).astype(dtype)[()])
            return self._parameter(self._scalars[-1])
        if operand.dtype.kind == "f" and dtype.kind in "iu":
            raise Refused("CUDA casts floats to integers differently")
        return operand if operand.dtype == dtype else self.line(operand.name, np.ones(1, dtype))

    def line(self, code: str, sample: np.ndarray) -> _Term:
        term = _Term(self, f"made{len(self._lines)}", sample)
        self._lines.append(f"const {_TYPES[term.dtype.str[1:]]} {term.name} = {code};")
        return term


class _Term(np.lib.mixins.NDArrayOperatorsMixin):
    """A variable in a kernel. `sample` is a tiny array of its dtype, whose value means nothing."""

    def __init__(self, kernel: Kernel, name: str, sample: Any) -> None:
        self.kernel, self.name, self.sample, self.dtype = kernel, name, sample, sample.dtype
        if self.dtype.str[1:] not in _TYPES or not self.dtype.isnative:
            raise Refused(f"a kernel has no {self.dtype}")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> _Term:
        samples = _samples(operands)
        rules.compatible_integers(*samples)
        result = ufunc(*samples)
        compares = result.dtype == bool and not ufunc.__name__.startswith("logical")
        dtype = np.result_type(*samples) if compares else result.dtype
        name = "sqrt" if ufunc is np.power and _takes_root(operands[1]) else ufunc.__name__
        return self._apply(name, [self.kernel.cast(x, dtype) for x in operands], result)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        samples = _samples(operands)
        rules.compatible_integers(*samples)
        result = function(*samples, **keywords)
        first, *others = operands
        others = [x if x is None else self.kernel.cast(x, result.dtype) for x in others]
        if function is np.where:
            return self._apply("where", [self.kernel.cast(first, np.dtype(bool)), *others], result)
        if function is not np.clip:
            raise Refused(f"a kernel has no {function.__name__}")
        clipped = self.kernel.cast(first, result.dtype)
        for name, bound in zip(("maximum", "minimum"), others, strict=True):
            # A tie gives the second, so -0.0 keeps its sign as in NumPy.
            clipped = clipped if bound is None else self._apply(name, [bound, clipped], result)
        return clipped

    def _apply(self, name: str, operands: list[_Term], result: np.ndarray) -> _Term:
        if (code := _C[operands[-1].dtype.kind].get(name)) is None:
            raise Refused(f"a kernel has no {name}")
        return self.kernel.line(code.format(*(each.name for each in operands)), result)

    def __pow__(self, exponent: Any) -> Any:
        return rules.power(self, exponent)

    def astype(self, dtype: Any, **options: Any) -> _Term:
        return self.kernel.cast(self, self.sample.astype(dtype, **options).dtype)


def _samples(operands: Sequence[Any]) -> list[Any]:
    return [each.sample if isinstance(each, _Term) else each for each in operands]


def _takes_root(exponent: Any) -> bool:
    """Recent NumPy takes a square root for a scalar 0.5, which gives -inf another result."""
    is_half = not isinstance(exponent, _Term) and exponent == 0.5
    return bool(is_half and np.isnan(np.power([-np.inf], 0.5)))


def _is_array(value: Any) -> bool:
    is_there = isinstance(value, DeviceArray) and value.library.has_arrays
    return (is_there or type(value) is np.ndarray) and value.ndim > 0


def _is_usual(value: Any) -> bool:
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy or _is_array(value) or type(value) in (bool, int, float, type(None))


@lru_cache(maxsize=256)
def _compiled(parameters: str, result: str, code: str) -> Any:
    # Without fused multiply-adds, it rounds where separate kernels do: a * b - a * b stays 0.
    options = ("--fmad=false",)
    return import_module("cupy").ElementwiseKernel(
        parameters, result, code, "chain", options=options
    )
