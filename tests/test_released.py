"""What was saved at format version 1 still opens, and gives what it gave."""

import json
import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm.arrays import NUMPY, view
from anygemm.dispatch import context_for, to_numpy

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
agt = pytest.importorskip("anygemm.torch")
pytest.importorskip("anygemm.transformers")

FOLDERS = [
    f"{x}-{y}" for x in ("llama", "mixtral", "gpt_oss", "gpt2") for y in ("saved", "command")
]


@pytest.fixture(scope="module")
def expected(released):
    return np.load(released / "expected.npz")


def check(model, expected):
    found = model(torch.arange(3, 12)[None]).logits.detach()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*FOLDERS, "mixtral-in-place"])
def test_folders(released, expected, name):
    check(agt.from_pretrained(released / name), expected[name])
    if name != "mixtral-command":  # that one is in the compressed-tensors layout
        check(transformers.AutoModelForCausalLM.from_pretrained(released / name), expected[name])


def test_a_models_pickle_and_state(released, expected, tmp_path):
    model = torch.load(released / "mixtral.pickle", weights_only=False)
    check(model, expected["mixtral-saved"])
    model.save_pretrained(tmp_path / "again")
    check(agt.from_pretrained(tmp_path / "again"), expected["mixtral-saved"])
    transformers.MixtralForCausalLM(agt.dequantize_(model).config).save_pretrained(tmp_path / "new")
    other = agt.from_pretrained(tmp_path / "new", "nvfp4")
    other.load_state_dict(torch.load(released / "mixtral.state"))
    check(other, expected["mixtral-saved"])


def test_layers(released, expected):
    nn = torch.nn
    net = nn.Sequential(nn.Linear(70, 40), nn.GELU(), nn.Linear(40, 9, bias=False))
    # The last layer stays dense, as a task head now does, and takes the values that it had packed.
    agt.quantize_(net, "mxfp4", activations="mxfp8", skip="2")
    net.load_state_dict(torch.load(released / "net.state"))
    exported = torch.export.load(released / "net.pt2").module()
    for each in (net, torch.load(released / "net.pickle", weights_only=False), exported):
        found = each(torch.from_numpy(expected["x"])).detach()
        np.testing.assert_allclose(found, expected["net"], rtol=1e-5, atol=1e-5)


def test_tensors(released, expected):
    pickled = pickle.loads((released / "tensors.pickle").read_bytes())
    assert len(pickled) == len(ag.load(released / "tensors.safetensors")) + 1 == 15
    for name, tensor in (*pickled.items(), *ag.load(released / "tensors.safetensors").items()):
        np.testing.assert_array_equal(tensor.dequantize(), expected[f"values {name}"])


def exported_weights(released, expected, name, revision=None):
    """The bytes and the description that an exported program holds for one weight."""
    fields = json.loads(json.loads((released / "descriptions.json").read_text())[name])
    context = context_for(name.partition(" ")[0], NUMPY)
    buffer = context.bring(NUMPY.view(expected[f"bytes {name}"]))
    return agt.operators.from_description(json.dumps([*fields[:4], revision or fields[4]]), buffer)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp6", "mxint8", "fp8_block"])
@pytest.mark.parametrize("device", ["cpu", "sim:sm_90", "sim:gfx950", "sim:gfx1100"])
def test_each_devices_exported_bytes(released, expected, device, format):
    weight = exported_weights(released, expected, f"{device} {format}")
    np.testing.assert_array_equal(
        to_numpy(view(weight.dequantize(), "values")), expected[f"values {format}"]
    )


@pytest.mark.parametrize(("revision", "advice"), [(1, "export the program again"), (3, "upgrade")])
def test_other_fp4_layouts_are_refused(released, expected, revision, advice):
    with pytest.raises(ValueError, match=advice):
        exported_weights(released, expected, "sim:sm_90 nvfp4", revision)
