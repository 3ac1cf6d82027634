from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import H, T, X
from megatron_det.kernels.inputs import HALF, below, call, fp32, integers, uniform, zeros

FAMILY = Family("own", "This package's kernels: the ordered sum, the digest and fixed-point accumulation.")
_ROOT = "megatron_det/numerics/"
_TESTS = "tests/unit_tests/determinism/numerics/"
_INTEGER = "Its atomics add integers, whose sum has no order."

file = FAMILY.file("ordered_sum_triton.py", root=_ROOT)
_ROWS = call("megatron_det.numerics.ordered_sum:revealing_data", (5, T * H), HALF, 0).then(
    lambda x, y: x.to(y), X
)
file.triton("ordered_sum_with_triton", _ROWS, zeros(T * H))
file.triton(
    "ordered_sum_with_triton",
    fp32(3, T * H),
    zeros(T * H, dtype="float32"),
    kwargs={"average": True},
    label="avg",
)
file.describe("ordered_sum_with_triton", test=_TESTS + "test_ordered_sum.py")

file = FAMILY.file("peer_sum_triton.py", root=_ROOT)
_DISTANCES = integers(0, 32, 64, 96, 128, dtype="int64")
file.triton("peer_sum_with_triton", fp32(5 * 2048), _DISTANCES, zeros(1500, dtype="float32"))
file.describe("peer_sum_with_triton", test=_TESTS + "test_ordered_sum.py")

file = FAMILY.file("digest_triton.py", root=_ROOT)
_WORDS, _KEYS = below(2**31, T * 1024, dtype="int32"), below(2**62, 4096)
file.triton("add_with_triton", _WORDS, 5, _KEYS, _KEYS, zeros(2, dtype="int64"), 1)
file.exempt(
    "digest_many_with_triton", "It takes addresses, which a case cannot copy. Its own test compares it."
)
file.describe("add_with_triton digest_many_with_triton", test=_TESTS + "test_digest.py", note=_INTEGER)

file = FAMILY.file("fixed_point_triton.py", root=_ROOT)
file.triton("accumulate_with_triton", below(2**40, T * H), fp32(T * H), 30, zeros(1, dtype="int32"))
file.triton("add_squares_with_triton", zeros(2, dtype="int64"), fp32(T * H), uniform(1) * 2**16)
file.triton(
    "sum_rows_with_triton", fp32(3, T * H), zeros(T * H, dtype="float32"), 30, zeros(1, dtype="int32")
)
file.describe("add_squares_with_triton", note=_INTEGER)
file.describe(
    "accumulate_with_triton add_squares_with_triton sum_rows_with_triton", test=_TESTS + "test_fixed_point.py"
)
