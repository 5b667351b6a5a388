"""Functions from arithmetic alone: libm has no vector forms, and PTX has no libm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from mge_syncbn.codegen.builder import F32, F64, I32, I64, Value, bits_of


@dataclass(frozen=True)
class Format:
    integer: ir.Type
    fraction_bits: int
    bias: int
    exp_terms: int  # enough of each series for the last bit
    log_terms: int
    erf_limit: float  # from here on, erf rounds to 1
    erf_terms: Sequence[float]
    sigmoid_terms: Sequence[float]  # of exp near zero


# Minimax fits of -log(1 - erf(x)) / x up to the limit, weighted by their effect on erf(x).
# fmt: off
ERF_TERMS_32 = (
    1.1283792067224034, 0.6366165043271873, 0.10281436230247804, -0.01932153681589472,
    0.00020537443901840963, 0.0012520783105830567, -0.00038115429523240496, 4.0734521517245154e-05,
)
ERF_TERMS_64 = (
    1.1283791670955126, 0.6366197723676121, 0.10277260330002848, -0.019128446962371443,
    -0.00020919523827376388, 0.001696210585499533, -0.0005901470689382006, 2.595603195863366e-05,
    6.428807362518503e-05, -2.932013027990122e-05, 2.791280319064381e-06, 3.569462272142316e-06,
    -2.433692474988439e-06, 8.562127164433427e-07, -1.7535498077433982e-07, 8.871563557013346e-09,
    7.627662016234465e-09, -3.1162391142169216e-09, 6.7446900248074e-10, -9.461573626661336e-11,
    8.64329944239495e-12, -4.712114441391413e-13, 1.1691589502917862e-14,
)
# A minimax fit of exp(x) for |x| < ln(2) / 2, with a relative error under 2 ** -23.
EXP_TERMS_32 = (1, 0.9999997, 0.49999148, 0.16667639, 0.04189816, 0.008290272)
# fmt: on

FORMATS = {
    F32: Format(I32, 23, 127, 7, 5, 4, ERF_TERMS_32, EXP_TERMS_32),
    F64: Format(I64, 52, 1023, 13, 11, 6, ERF_TERMS_64, [1 / math.factorial(k) for k in range(14)]),
}

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469058277e-4


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    form = FORMATS[exponent.element]
    biased = (exponent + (2.0**form.fraction_bits + form.bias)).bitcast(form.integer)
    return (biased << form.fraction_bits).bitcast(exponent.element)


def _round(x: Value) -> Value:
    shifter = 1.5 * 2.0 ** FORMATS[x.element].fraction_bits
    return (x + shifter) - shifter


def _split_exp(x: Value) -> tuple[Value, Value]:
    """The whole number k and the small m for which exp(x) is (1 + m) * 2 ** k."""
    form = FORMATS[x.element]
    exponent = _round(x * (1 / math.log(2)))
    rest = exponent.fma(-LN2_LOW, exponent.fma(-LN2_HIGH, x))
    terms = [1 / math.factorial(k + 1) for k in range(form.exp_terms)]
    return exponent, rest * _polynomial(rest, terms)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(x), and expm1(x) for |x| < ln(2) / 2."""
    form = FORMATS[x.element]
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    exponent, series = _split_exp(x.at_least(-limit).at_most(limit))
    # Two factors, because 2 ** exponent alone may overflow or be subnormal.
    half = _round(exponent * 0.5)
    return (series + 1) * _power_of_two(half) * _power_of_two(exponent - half), series


def exp(x: Value) -> Value:
    return _exp_parts(x)[0]


def expm1(x: Value) -> Value:
    whole, near_zero = _exp_parts(x)
    return (x.intrinsic("fabs") < 0.34).select(near_zero, whole - 1)


def sigmoid(x: Value) -> Value:
    """Beside 1, exp needs no subnormal results, and may reach infinity a little early."""
    form = FORMATS[x.element]
    x = x.at_most(64).at_least(-(form.bias + 1) * math.log(2))
    # Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
    shifter = 1.5 * 2.0**form.fraction_bits + form.bias
    shifted = x.fma(-1 / math.log(2), shifter)
    exponent = shifted - shifter
    rest = exponent.fma(-LN2_LOW, exponent.fma(-LN2_HIGH, -x))
    scale = (shifted.bitcast(form.integer) << form.fraction_bits).bitcast(x.element)
    return _polynomial(rest, form.sigmoid_terms).fma(scale, 1).reciprocal()


def _moderate_expm1(x: Value) -> Value:
    """For |x| < 64, where a power of two needs no care."""
    exponent, series = _split_exp(x)
    scale = _power_of_two(exponent)
    return series.fma(scale, scale - 1)


def _copysign(magnitude: Value, sign: Value) -> Value:
    """On bits: LLVM moves a later cast to float16 into its own, and then calls a library."""
    width = bits_of(sign.element)
    integer, sign_bit = ir.IntType(width), -1 << width - 1
    bits = magnitude.bitcast(integer) & ~sign_bit | sign.bitcast(integer) & sign_bit
    return bits.bitcast(sign.element)


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(x.intrinsic("fabs").at_most(20) * 2)
    return _copysign(grown / (grown + 2), x)


def erf(x: Value) -> Value:
    form = FORMATS[x.element]
    size = x.intrinsic("fabs").at_most(form.erf_limit)
    return _copysign(_moderate_expm1(-size * _polynomial(size, form.erf_terms)), x)


def log(x: Value) -> Value:
    form = FORMATS[x.element]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).bitcast(form.integer)
    # x = mantissa * 2 ** exponent, with the mantissa between sqrt(1/2) and sqrt(2).
    lowest = x.like(math.sqrt(0.5)).bitcast(form.integer)
    shifted = bits + (x.like(1).bitcast(form.integer) - lowest)
    mantissa = ((shifted & (1 << form.fraction_bits) - 1) + lowest).bitcast(x.element)
    biased = (shifted >> form.fraction_bits).to(I32).to(x.element)
    exponent = biased - subnormal.select(x.like(form.bias + form.fraction_bits), form.bias)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(form.log_terms)])
    result = exponent.fma(LN2_HIGH, exponent.fma(LN2_LOW, series))
    outside = x.equals(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select((x < math.inf).select(result, x), outside)


def log1p(x: Value) -> Value:
    whole = x + 1
    rounding = (x - (whole - 1)) / whole
    return log(whole) + rounding.is_nan().select(0, rounding)


def floor_divide(a: Value, b: Value) -> Value:
    """Of integers. As in NumPy, a division by zero gives zero."""
    dividend, divisor = (a < 0).select(-a, a), (b < 0).select(-b, b.at_least(1))
    quotient = ((a ^ b) < 0).select(-dividend.ceil_div(divisor), dividend // divisor)
    return b.equals(0).select(0, quotient)


def power(base: Value, exponent: Value) -> Value:
    def is_whole(x: Value) -> Value:
        return x.intrinsic("floor").equals(x)

    size = base.intrinsic("fabs")
    magnitude = (exponent.equals(0) | size.equals(1) & ~exponent.is_nan()).select(
        1, exp(exponent * log(size))
    )
    is_odd = is_whole(exponent) & ~is_whole(exponent * 0.5)
    signed = is_odd.select(_copysign(magnitude, base), magnitude)
    undefined = (base < 0) & (size < math.inf) & ~is_whole(exponent)
    return base.equals(1).select(1, undefined.select(math.nan, signed))
