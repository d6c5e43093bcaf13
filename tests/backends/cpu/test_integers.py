"""The CPU's ways with integer weights, on data that conformance does not reach."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance import check, data
from anygemm.conformance.cases import ACT_ORDER, Q4_K, Case


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_code_decodes_in_every_column_of_a_tile(bits):
    codes = ((np.arange(1 << bits)[:, None] + 37 * np.arange(32)) % (1 << bits)).astype(np.uint8)
    format = ag.Format(f"uint{bits}", "float16", 32, zero_point=3)
    w = ag.QuantizedTensor.from_codes(codes, np.float16(1), format)
    rows = [ag.gemm(x[None], w.T)[0] for x in np.eye(32, dtype=np.float32)]
    np.testing.assert_array_equal(np.transpose(rows), codes - 3.0)


@pytest.mark.parametrize("format", ["int4", "int4_zp"])
def test_a_huge_activation_over_a_zero_weight_costs_no_accuracy(format):
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (20, 256), np.uint8)
    codes[:, ::50] = 8
    zeros = {"zero_points": np.full((20, 2), 8)} if format == "int4_zp" else {}
    w = ag.QuantizedTensor.from_codes(codes, np.ones((20, 2)), format, **zeros)
    x = random.integers(-4, 5, (1, 256)).astype(np.float32)
    expected = x @ (codes - 8.0).T
    x[:, ::50] = 1e20
    np.testing.assert_array_equal(ag.gemm(x, w.T), expected)


@pytest.mark.parametrize(
    "format", [Q4_K, ag.Format("uint5", "float32", 16, offset=True), ag.formats.FORMATS["int4_zp"]]
)
def test_one_or_two_rows_over_two_blocks_of_k(format):
    assert not check(Case("float32", format, ((1, 37, 8392), (2, 17, 331))), "cpu", 0)


@pytest.mark.parametrize(("a", "layouts"), [("float32", "rcrr"), ("bfloat16", "ncrr")])
def test_act_order_gathers_a_once_for_wide_weights(a, layouts):
    assert not check(Case(a, ACT_ORDER, ((3, 520, 331), (40, 520, 331)), layouts=layouts), "cpu", 0)


def test_one_gathering_plan_serves_any_number_of_rows():
    random = np.random.default_rng(0)
    held = data.block_values((520, 331), ACT_ORDER, True, random)
    w, values = data.quantized(held, ACT_ORDER, "cpu")
    for m in (33, 40, 35):
        x = random.integers(-4, 5, (m, 331)).astype(np.float32)
        assert "gathering A" in ag.solutions(x, w.T)[0].name
        np.testing.assert_array_equal(ag.gemm(x, w.T), x @ values.T)
