"""Seeded random layers of experts and gated products, each held to the float64 reference.

Usage: python tests/stress/random_layers.py DEVICE COUNT SEED

Each seed fixes the types and layouts of one layer and one product, which run at a few sizes.
"""

import sys
from dataclasses import replace

from random_products import WIDE, Dice

from anygemm.conformance.layers import LayerCase
from anygemm.conformance.trial import Trial
from anygemm.dispatch import device_name
from anygemm.reference import GATES

SIZES = 3
LONGEST = {"sim": (100, 100, 200)}


def layer_faults(dice, device, longest):
    x, layout = dice.pick(*WIDE, "bfloat16", "bfloat16"), dice.pick(*"ccccrpsnm")
    weights = dice.format() if dice.chance(0.7) else dice.pick(x, x, *WIDE)
    epilogue = dice.pick(*GATES, *GATES, "relu", None)
    can_pair = isinstance(weights, str) or (layout == "c" and not weights.permuted)
    case = LayerCase(
        *(x, weights, tuple(dice.extent(longest[0]) for _ in range(SIZES))),
        experts=dice.pick(1, 2, 3, 5, 9, 33, 70),
        top_k=dice.pick(1, 2, 2, 3, 4, 11),
        widths=(dice.extent(longest[2]), dice.extent(longest[1])),
        epilogue=epilogue,
        biases=dice.chance(0.5),
        layouts=dice.pick(*"rrpppcsnmb") + layout,
        is_pair=can_pair and epilogue in GATES and dice.chance(0.3),
    )
    yield from (f"{case}: {fault}" for fault in case.faults(device, dice.random))


def product_faults(dice, device, longest):
    case = dice.case()
    while case.d.startswith(("complex", "int")):
        case = dice.case()
    case = replace(case, epilogue=dice.pick(*GATES))
    is_grouped = case.batches == ((), ()) and dice.chance(0.4)
    for _ in range(SIZES):
        m, n, k = map(dice.extent, longest)
        if is_grouped:
            shares = dice.random.dirichlet([0.5] * dice.pick(1, 2, 9, 40))
            case = replace(case, groups=tuple((shares * m).astype(int).tolist()))
        trial = Trial(case, (m, 2 * n, k), False, (), device, dice.random)
        plan = dice.pick(*trial.solutions())
        yield from (f"{(m, 2 * n, k)}, {plan.name}, {case!r}: {x}" for x in trial.run(plan))


def main(device, count, first_seed):
    device, wrong = device_name(device), 0
    longest = LONGEST.get(device.partition(":")[0], (300, 200, 500))
    seeds = range(int(first_seed), int(first_seed) + -(-int(count) // (2 * SIZES)))
    for seed in seeds:
        for faults in (layer_faults, product_faults):
            for fault in faults(Dice(seed), device, longest):
                wrong += 1
                print(f"seed {seed}, {fault}", flush=True)
    print(f"{len(seeds) * 2 * SIZES} calls, {wrong} wrong")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
