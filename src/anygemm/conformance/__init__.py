"""One suite of products that every back end and every solution must get right."""

from anygemm.conformance.cases import Case, cases
from anygemm.conformance.trial import check

__all__ = ["Case", "cases", "check"]
