"""The policy file, parsed once into immutable, validated values. No I/O beyond reading it."""

from caudal.policy.policy import Policy
from caudal.policy.specs import Jobs, Limit

__all__ = ["Jobs", "Limit", "Policy"]
