"""Seeded random products, each held to the float64 reference. CI runs a slice of them.

Usage: python tests/stress/random_products.py DEVICES COUNT [FIRST_SEED]

DEVICES has commas between names, which take turns. A seed fixes the types and layouts of a family
of products, so that they share kernels.
"""

import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle

import numpy as np
from guard_pages import fenced

import anygemm as ag
from anygemm.arrays import View, as_numpy, packed_strides, spec_of, view
from anygemm.conformance import Case
from anygemm.conformance.trial import Trial
from anygemm.dispatch import device_name, to_numpy
from anygemm.formats import dtypes

WIDE = ("float32", "float32", "bfloat16", "bfloat16", "float16", "float64")
REAL = (*WIDE, *(dtype.name for dtype in dtypes.FP8))
ELEMENTS = ("e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8")
FLOAT_SCALES = ("float16", "bfloat16", "float32")
SCALES = ("e8m0", "ue4m3", "ue5m3", *FLOAT_SCALES)
GROUPS = (16, 32, 32, 64, 128, 128, 256)
BLOCKS = (1, 5, 16, 24, 32, 64, 128, (1, None), (None, None), (None, 32), (3, 7), (32, 32))
BATCHES = (((2,), (2,)), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((0,), ()))
FAMILY = {"cpu": 100, "cuda": 100, "hip": 100, "sim": 4}
LONGEST = {"cpu": (150, 300, 700), "cuda": (700, 700, 1500), "hip": (700, 700, 1500)}


class Dice:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def extent(self, longest):
        """Most are short. Some are a multiple of 16, or next to one."""
        length = int((longest + 1) ** self.random.random() ** 0.6)
        if self.chance(0.4):
            return max(-(-length // 16) * 16 + self.pick(-1, 0, 0, 0, 1), 0)
        return length * self.chance(0.98)

    def format(self):
        if self.chance(0.35):
            return self.integer_format()
        if self.chance(0.7):
            return self.pick(*ag.FORMATS.values())
        return ag.Format(
            *(self.pick(*x) for x in (ELEMENTS, SCALES, BLOCKS)),
            self.pick(False, False, False, True, "row"),
        )

    def integer_format(self):
        """Most have blocks that a checkpoint might. `Trial` makes some scales zero or negative."""
        bits, scale = self.pick(4, 4, 4, *range(2, 9)), self.pick(*FLOAT_SCALES)
        block, superblock = self.pick(*(GROUPS if self.chance(0.75) else BLOCKS)), None
        if isinstance(block, int) and self.chance(0.25):
            scale, superblock = "float16", self.pick(math.lcm(256, block), block, 3 * block)
        middle, anywhere = 1 << (bits - 1), int(self.random.integers(1 << bits))
        return ag.Format(
            *(f"uint{bits}", scale, block),
            zero_point=self.pick("stored", "stored", middle, middle, 0, anywhere),
            offset=self.chance(0.35),
            superblock=superblock,
            permuted=self.chance(0.25),
        )

    def case(self):
        family = self.pick(*["weights"] * 8, *["narrow"] * 4, *["dense"] * 5, "complex", "int8")
        a, b, c, d = (self.pick(*types) for types in (REAL, REAL, REAL, WIDE + REAL))
        alpha, beta = self.pick(1, 1, 1, 0.5, -3, 0), self.pick(1, 1, -2, 0.25, 0)
        epilogue = self.pick(*[None] * 8, "relu", "gelu", "gelu_tanh", "silu")
        if family == "weights":
            a, b = (self.pick(*WIDE, a), self.format())[:: self.pick(1, 1, 1, -1)]
        elif family == "narrow":
            a, b = self.format(), self.format()
        elif family == "dense":
            b = self.pick(a, a, b, "int8")
        elif family == "complex":
            a = d = self.pick("complex64", "complex128")
            b, c, alpha, epilogue = self.pick(a, *WIDE), self.pick(a, c), alpha * (1 - 2j), None
        else:
            a, b, c, d, alpha, beta, epilogue = "int8", "int8", "int32", "int32", 3, -1, None
        letters = ("rrrppcsnmb", "ccccrpsnmb", "rpcsnmbbb", "rrrppcsnm")
        return Case(
            *(a, b, (), d, self.pick(None, c, d), "".join(self.pick(*x) for x in letters)),
            *(alpha, beta, epilogue),
            batches=self.pick(*BATCHES) if self.chance(0.15) else ((), ()),
            scalars_on_device=family not in ("complex", "int8") and self.chance(0.1),
        )


def faults_of_family(seed, device, count=None):
    dice, device, faults = Dice(seed), device_name(device), []
    case, kind = dice.case(), device.partition(":")[0]
    is_grouped = case.batches == ((), ()) and dice.chance(0.12)
    solution = dice.random.integers(100)
    overlap = dice.pick(None, None, None, "a", "b", "c")
    for i in range(count or FAMILY[kind]):
        size = tuple(map(dice.extent, LONGEST.get(kind, (70, 140, 300))))
        if is_grouped:
            shares = dice.random.dirichlet([0.5] * dice.pick(1, 2, 5, 9))
            case = replace(case, groups=tuple((shares * size[0]).astype(int).tolist()))
        trial = Trial(case, size, dice.chance(0.5), (), device, dice.random)
        plans = trial.solutions()
        plan = plans[solution % len(plans) if i % 2 else 0]
        if device == "cpu":
            ag.set_num_threads(dice.pick(1, 2, 5))
            operands = trial.a, trial.b, trial.c
            trial.a, trial.b, trial.c = (x if x is None else fenced(x, i % 4) for x in operands)
        if i % 4 == 2 and (out := over(getattr(trial, str(overlap), None), trial)) is not None:
            trial.multiply(out, None)
            loosest = max(plans, key=lambda x: (x.tolerance, x.rescales))
            found = trial.judge(to_numpy(view(out, "out")), loosest)
        elif device == "cpu" and i % 3 == 0:
            out = fenced(trial.new_d().array, i % 4)
            trial.multiply(out, plan)
            found = trial.judge(out, plan)
        else:
            found = trial.run(plan)
        faults += (f"seed {seed}, {device}, {size}, {plan.name}, {case!r}: {x}" for x in found)
    return faults


def over(operand, trial):
    """A D in a dense operand's memory, if it fits there: the operand itself, if it can be."""
    if operand is None or isinstance(operand, ag.QuantizedTensor):
        return None
    held, dtype = view(operand, "operand"), dtypes.as_dtype(trial.case.d, "d")
    spec, (low, high) = held.spec, held.spec.span
    if (spec.shape, spec.dtype) == (trial.shape, dtype) and 0 not in spec.strides:
        return operand
    start = held.pointer + low + -(held.pointer + low) % dtype.itemsize
    if start + math.prod(trial.shape) * dtype.itemsize > held.pointer + high:
        return None
    strides, aligned = packed_strides(trial.shape, dtype.itemsize), start % 16 == 0
    d = View(spec_of(dtype, trial.shape, strides, spec.device, spec.library, aligned), start, held)
    return as_numpy(d) if spec.device == "cpu" else d


def main(devices, count, first_seed="0"):
    devices = devices.split(",")
    size = FAMILY[devices[0].partition(":")[0]]
    seeds = range(int(first_seed), int(first_seed) + -(-int(count) // size))
    wrong = 0
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for done, faults in enumerate(pool.map(faults_of_family, seeds, cycle(devices)), 1):
            wrong += len(faults)
            for fault in faults[:2]:
                print(fault, flush=True)
            if done % 10 == 0 or done == len(seeds):
                print(f"{done * size} products, {wrong} wrong", flush=True)
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
