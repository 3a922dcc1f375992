"""A charge, signed and handed to the caller, so that any worker can settle it and admitting writes no record."""

from __future__ import annotations

import hmac
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode

from msgspec import Struct, msgpack

from caudal.engine.decision import Decision
from caudal.engine.keys import key_part
from caudal.engine.planner import Planner, checked_costs
from caudal.engine.steps import Batch, Outcome, Write
from caudal.errors import CallError
from caudal.limiter.admission import settlement
from caudal.limiter.programs import Program
from caudal.policy.units import DAY_US

GOOD_FOR_US = DAY_US
_USED_PREFIX = b"receipt"
_SIGNATURE_BYTES = 16


class _Receipt(Struct, array_like=True):
    id: bytes
    subject: dict[str, str]
    amounts: dict[str, int]
    keys: list[bytes]
    outcome: Outcome


class Receipts:
    def __init__(self, token: str) -> None:
        self._key = hmac.digest(token.encode(), b"receipts", "sha256")

    def issue(self, decision: Decision) -> str | None:
        plan = decision.plan
        if not decision or plan.outline.exempt:
            return None
        amounts = {item.rule.name: amount for item, amount in zip(plan.outline.items, plan.amounts, strict=True)}
        keys = [key for key, _, _ in plan.batch.charges]
        content = msgpack.encode(_Receipt(os.urandom(16), plan.subject, amounts, keys, decision.outcome))
        return urlsafe_b64encode(self._signature(content) + content).decode()

    def settle(self, planner: Planner, text: str, cost: int | dict[str, int]) -> Program[bool]:
        """Whether this was the receipt's first use. Later ones change nothing."""
        receipt = self._read(text)
        names = tuple(receipt.amounts)
        checked_costs(names, cost)  # before the receipt is used up
        plan = planner.plan(names, receipt.subject, receipt.amounts)
        if [key for key, _, _ in plan.batch.charges] != receipt.keys:
            raise CallError("The policy has changed these limits since the receipt was issued.")
        key, until_us = _USED_PREFIX + key_part("id", receipt.id.hex()), receipt.outcome.now_us + GOOD_FOR_US
        claim = yield Batch(checks=((key, None, until_us),), writes=(Write(key, b"used", until_us),))
        if claim.allowed:
            yield from settlement(Decision(True, plan, receipt.outcome), cost)
        elif claim.now_us >= until_us:
            raise CallError("The receipt is over a day old, so its charge stands.")
        return claim.allowed

    def _read(self, text: str) -> _Receipt:
        try:
            signed = urlsafe_b64decode(text)
        except ValueError:
            signed = b""
        signature, content = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(content)):
            raise CallError("The receipt is not one that /api/admit gave under this admin token.")
        return msgpack.decode(content, type=_Receipt)

    def _signature(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")[:_SIGNATURE_BYTES]
