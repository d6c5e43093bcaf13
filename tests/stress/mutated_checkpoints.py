"""Damages the sample checkpoints. Each must then load, or be refused by name. CI runs a slice.

Usage: python tests/stress/mutated_checkpoints.py COUNT
"""

import json
import random
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import anygemm as ag

ODD_VALUES = (
    *(None, True, 0, -1, 1, 3, 64, 2**31, 2**64, 0.5, float("nan"), "", "x", "re:(", "F32", "U8"),
    *([], [0], [-1, 4], [2**40, 2**40], [[1]], [None, None], {}, {"x": {}}),
)


def changed_tree(tree, dice):
    """One node is replaced or dropped. Text that holds JSON counts as a tree."""
    if isinstance(tree, str) and tree.startswith("{"):
        return json.dumps(changed_tree(json.loads(tree), dice))
    if not tree or not isinstance(tree, dict | list) or dice.random() < 0.08:
        return dice.choice(ODD_VALUES)
    key = dice.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if dice.random() < 0.1:
        del tree[key]
    else:
        tree[key] = changed_tree(tree[key], dice)
    return tree


def mutated(file, dice):
    data = bytearray(file.read_bytes())
    if file.suffix == ".json" and dice.random() < 0.9:
        return json.dumps(changed_tree(json.loads(data), dice)).encode()
    if file.suffix == ".safetensors" and dice.random() < 0.6:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(changed_tree(json.loads(data[8:end]), dice)).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]
    if dice.random() < 0.15:
        return data[: dice.randrange(len(data))]
    for _ in range(dice.choice((1, 1, 2, 8))):
        at = dice.randrange(min(dice.choice((64, 400, len(data))), len(data)))
        data[at] = dice.choice((0, 0xFF, data[at] ^ 1 << dice.randrange(8)))
    return data


def outcomes(samples, count):
    files = sorted(x for x in samples.glob("*/*") if x.suffix in (".json", ".safetensors", ".gguf"))
    for seed in range(count):
        dice = random.Random(seed)
        file = dice.choice(files)
        original = file.read_bytes()
        file.write_bytes(mutated(file, dice))
        try:
            for tensor in ag.load(file.parent).values():
                if isinstance(tensor, ag.QuantizedTensor):
                    assert tensor.dequantize().shape == tensor.shape
            yield "loaded"
        except ValueError as error:
            assert file.parent.name in str(error), (seed, error)
            yield "refused"
        finally:
            file.write_bytes(original)


def unpack_samples(folder):
    for name in ("checkpoints", "integer-checkpoints"):
        with zipfile.ZipFile(Path(__file__).parents[1] / f"data/{name}.zip") as archive:
            archive.extractall(folder)
    (folder / "anygemm").mkdir()
    weight = ag.quantize(np.arange(210.0).reshape(3, 70), "nvfp4")
    (shuffled,) = ag.load(folder / "gptq-v1-actorder").values()
    (nested,) = ag.load(folder / "gguf-q4_k").values()
    tensors = {"w": weight, "shuffled": shuffled, "nested": nested, "bias": np.ones(3)}
    ag.save(folder / "anygemm/model.safetensors", tensors)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(dict(Counter(outcomes(unpack_samples(Path(folder)), int(sys.argv[1])))))
