"""One suite of calls that every back end and every solution must get right."""

import zlib

import numpy as np

from anygemm.conformance.cases import Case, products
from anygemm.conformance.layers import LayerCase, RowsCase, layers
from anygemm.conformance.trial import check_product
from anygemm.dispatch import device_name

AnyCase = Case | LayerCase | RowsCase

__all__ = ["AnyCase", "Case", "LayerCase", "RowsCase", "cases", "check"]


def cases(quick: bool = False) -> list[AnyCase]:
    every: list[AnyCase] = [*products(), *layers()]
    return [case for case in every if case.is_quick or not quick]


def check(
    case: AnyCase, device: str, other_solutions: int | None = None, brief: bool = False
) -> list[str]:
    """Runs the best solution and `other_solutions` more (by default, all), and lists the faults.

    Each size of a product takes exact data and random data, or if `brief`, the two take turns.
    """
    random, device = np.random.default_rng(zlib.crc32(str(case).encode())), device_name(device)
    if isinstance(case, Case):
        return check_product(case, device, random, other_solutions, brief)
    return list(case.faults(device, random))
