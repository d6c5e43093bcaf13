"""Everything that a `QuantizedTensor` does, for formats with more planes than scales."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm import QuantizedTensor
from anygemm.conformance.cases import ACT_ORDER, INTEGER_FORMATS, Q4_K

every_format = pytest.mark.parametrize("format", INTEGER_FORMATS, ids=str)


def made_up(format, shape):
    """Gives codes, the other planes, and the values that they mean, all without anygemm."""
    random, (*batch, rows, columns) = np.random.default_rng(0), shape
    height, length = (side or 10**6 for side in format.block)
    grid = (*batch, -(-rows // height), -(-columns // length))

    def spread(plane, length=length):
        at = np.arange(rows)[:, None] // height, np.arange(columns) // length
        return plane.astype(float)[..., *at]

    def factors(name):
        if not format.superblock:
            planes[name] = random.standard_normal(grid).astype(format.scale.name)
            return spread(planes[name])
        planes[name] = random.integers(-128, 128, grid, np.int8)
        outer = random.standard_normal((*batch, rows, -(-columns // format.superblock)))
        planes[f"super_{name}"] = outer = outer.astype(np.float16)
        return spread(planes[name]) * spread(outer, format.superblock)

    planes, zero = {}, format.zero_point
    codes = random.integers(0, 2**format.element.bits, shape, np.uint8)
    if zero == "stored":
        planes["zero_points"] = random.integers(0, 2**format.element.bits, grid, np.uint8)
        zero = spread(planes["zero_points"])
    values = (codes.astype(float) - zero) * factors("scales")
    if format.offset:
        values += factors("offsets")
    if format.permuted:
        order = np.argsort(random.random((*batch, min(rows, 1), columns)))
        planes["permutation"] = order.astype(np.int32)
        np.put_along_axis(values, np.broadcast_to(order, shape), values.copy(), -1)
    return codes, planes, values


def tensor_and_values(format, shape):
    codes, planes, values = made_up(format, shape)
    return QuantizedTensor.from_codes(codes, format=format, **planes), values


def assert_holds(tensor, codes, planes, values):
    np.testing.assert_array_equal(tensor.dequantize("float64"), values, strict=True)
    np.testing.assert_array_equal(tensor.codes(), codes, strict=True)
    found = tensor.planes()
    assert found.keys() == planes.keys()
    for name, plane in planes.items():
        np.testing.assert_array_equal(found[name], plane, name, strict=True)


@every_format
def test_parts_go_in_and_come_out(format, device):
    codes, planes, values = made_up(format, (2, 19, 301))
    tensor = QuantizedTensor.from_codes(codes, format=format, **planes).to(device)
    data = ag.pack(codes, format.element.bits)
    np.testing.assert_array_equal(tensor.packed(), data)
    np.testing.assert_array_equal(tensor.dequantize(), values.astype(np.float32))
    packed = QuantizedTensor.from_packed(data, format=format, shape=codes.shape, **planes)
    for same in (tensor, packed, pickle.loads(pickle.dumps(tensor))):
        assert_holds(same, codes, planes, values)


@every_format
def test_blocks_down_the_columns(format):
    codes, planes, values = made_up(format, (2, 19, 301))
    upright = QuantizedTensor.from_codes(codes, format=format, **planes)
    planes = {name: plane.mT for name, plane in planes.items()}
    tensor = QuantizedTensor.from_codes(codes.mT, format=format, axis=-2, **planes)
    for same in (tensor, upright.mT, pickle.loads(pickle.dumps(tensor))):
        assert same.axis == -2
        assert_holds(same, codes.mT, planes, values.mT)
    np.testing.assert_array_equal(tensor[1].T.dequantize("float64"), values[1])
    np.testing.assert_array_equal(tensor[..., 3:].dequantize("float64"), values.mT[..., 3:])


@every_format
@pytest.mark.parametrize("simulated", ["sim:gfx950", "sim:sm_90"])
def test_moves_between_layouts(format, simulated):
    codes, planes, values = made_up(format, (2, 17, 261))
    moved = QuantizedTensor.from_codes(codes, format=format, **planes).to(simulated)
    np.testing.assert_array_equal(moved.dequantize("float64"), values)
    assert_holds(moved.to("cpu"), codes, planes, values)


@every_format
def test_slices(format, device):
    tensor, values = tensor_and_values(format, (2, 19, 801))
    indices = [1, np.s_[::-1], np.s_[1, 7], np.s_[:, 3:17], np.s_[0, 5:5]]
    if format.block_rows == 1:
        indices.append(np.s_[:, ::-2])
    if not format.permuted:
        indices += [np.s_[..., 256:700], np.s_[0, 2, 3:9], np.s_[..., :0]]
    for index in indices:
        part = tensor.to(device)[index]
        np.testing.assert_array_equal(part.dequantize("float64"), values[index], str(index))


@every_format
def test_one_axis(format):
    codes, planes, values = made_up(format, (1, 301))
    planes = {name: plane[0] for name, plane in planes.items()}
    tensor = QuantizedTensor.from_codes(codes[0], format=format, **planes)
    assert_holds(tensor, codes[0], planes, values[0])


@pytest.mark.parametrize("format", [Q4_K, ACT_ORDER], ids=str)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 2, 2)])
def test_empty(format, shape, device):
    codes, planes, values = made_up(format, shape)
    tensor = QuantizedTensor.from_codes(codes, format=format, **planes).to(device)
    assert_holds(pickle.loads(pickle.dumps(tensor)), codes, planes, values)
    assert ag.quantize(values, "int4_zp", rule="mse").to(device).dequantize().shape == shape


@pytest.mark.parametrize("name", ["scales", "offsets", "super_scales", "super_offsets"])
def test_what_is_not_finite_makes_its_block_nan(name, device):
    format = Q4_K if "super" in name else ag.Format("uint5", "float16", 32, offset=True)
    codes, planes, values = made_up(format, (3, 512))
    length = format.superblock or 32
    planes[name][1, 1], values[1, length : 2 * length] = np.inf, np.nan
    tensor = QuantizedTensor.from_codes(codes, format=format, **planes).to(device)
    np.testing.assert_array_equal(tensor.dequantize("float64"), values)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        (ACT_ORDER, {"zero_points": None}, "needs zero_points"),
        (ACT_ORDER, {"permutation": None}, "needs a permutation"),
        (ACT_ORDER, {"offsets": np.ones((2, 2))}, "has no offsets"),
        (ACT_ORDER, {"zeros": np.ones((2, 2))}, "has no zeros"),
        (ACT_ORDER, {"codes": np.full((2, 256), 16)}, "codes must lie in 0..15"),
        (
            ACT_ORDER,
            {"zero_points": np.full((2, 2), 16, np.uint8)},
            "zero_points must lie in 0..15",
        ),
        (ACT_ORDER, {"zero_points": np.full((2, 2), -1, np.int8)}, "zero_points must lie in 0..15"),
        (ACT_ORDER, {"zero_points": np.ones((2, 2))}, "zero_points is float64"),
        (ACT_ORDER, {"zero_points": np.ones((2, 3), np.uint8)}, r"need \(2, 2\)"),
        (ACT_ORDER, {"scales": np.full((2, 2), 0.1)}, "float16 cannot"),
        (ACT_ORDER, {"permutation": np.zeros((1, 256), np.int32)}, "each of 0..255 once"),
        (ACT_ORDER, {"permutation": np.arange(256)[None] + 2**32}, "int32 cannot"),
        (Q4_K, {"super_offsets": None}, "needs super_offsets"),
        (Q4_K, {"scales": np.full((2, 8), 128)}, "int8 cannot"),
        (Q4_K, {"super_scales": np.ones((2, 8), np.float16)}, r"need \(2, 1\)"),
    ],
)
def test_bad_planes(format, change, message):
    codes, planes, _ = made_up(format, (2, 256))
    with pytest.raises((ValueError, TypeError), match=message):
        QuantizedTensor.from_codes(format=format, **({"codes": codes} | planes | change))


@pytest.mark.parametrize(("format", "message"), [(Q4_K, "blocks of 256"), (ACT_ORDER, "act-order")])
def test_slices_that_would_part_a_block(format, message):
    with pytest.raises(ValueError, match=message):
        tensor_and_values(format, (2, 512))[0][:, 128:]
