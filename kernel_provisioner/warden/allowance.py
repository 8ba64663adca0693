"""The time and the hosts that a resumed sandbox or a fork starts with: what its forerunner had left."""

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..errors import Code, SandboxError
from ..ipc import addresses, wardens
from ..policy import Policy, bounds
from ..protocol.control import Allowance, GetAllowance
from ..protocol.launch import Claim
from ..storage import paused
from .carried import Carried
from .clocks import Lifetime, SavedLifetime, SavedTask
from .context import Context
from .limits import boot_time

# A fork gets the stricter of its parent's value and that of the policy now in force.
_BOUNDED = (
    *("lifetime", "cell_timeout", "task_timeout", "task_gap"),
    *("allow_hosts", "deny_hosts", "unlisted_hosts", "ports"),
)


class Inherited(NamedTuple):
    claim: Claim
    carried: Carried
    lifetime: Lifetime
    task: SavedTask


def of(context: Context) -> Allowance:
    policy, carried = context.claim.policy.to_json(), context.carried
    time_left = context.lifetime.left(boot_time())
    settings = {name: policy[name] for name in _BOUNDED}
    return Allowance(
        settings, context.lifetime.limit, time_left, context.clocks.task_used, carried.rules, carried.growth
    )


async def inherit(state: Path, claim: Claim, scratch: str) -> Inherited:
    """For a claim that names a checkpoint."""
    assert claim.checkpoint
    if claim.checkpoint.kernel == claim.id:
        mark = paused.read(state, claim.id)
        if not mark or mark.checkpoint != claim.checkpoint.checkpoint:
            raise SandboxError("It is no longer paused.", code=Code.NOT_FOUND)
        last, age = mark.allowance, mark.age
    else:
        last, age = await _of_parent(state, claim.checkpoint.kernel)
        parent, policy = Policy.from_json(last.policy), claim.policy
        narrowed = {
            name: bounds.clamped(name, getattr(policy, name), getattr(parent, name)) for name in _BOUNDED
        }
        claim = msgspec.structs.replace(claim, policy=replace(policy, **narrowed))
    lifetime = _lifetime(claim, last, age, boot_time())
    if lifetime.trip(boot_time()):
        raise SandboxError("It has reached its `lifetime`.", code=Code.REFUSED)
    task = SavedTask(last.task_used, time.monotonic() - age)
    return Inherited(claim, Carried(scratch, last.growth, list(last.rules)), lifetime, task)


async def _of_parent(state: Path, kernel_id: str) -> tuple[Allowance, float]:
    """With its age in seconds."""
    if mark := paused.read(state, kernel_id):
        return mark.allowance, mark.age
    for address in addresses.control_sockets(state, kernel_id):
        try:
            if addresses.kernel_of(address) == kernel_id:
                return await wardens.ask(address, GetAllowance()), 0.0
        except SandboxError:
            continue  # A restart leaves two wardens for a moment.
    if mark := paused.read(state, kernel_id):
        return mark.allowance, mark.age
    raise SandboxError("The sandbox that it is a fork of has ended.", code=Code.NOT_FOUND)


def _lifetime(claim: Claim, last: Allowance, age: float, now: float) -> Lifetime:
    """The clock has run on. A limit that has been lowered since applies, with what a person had added."""
    used = age + (last.lifetime or 0.0) - (last.time_left or 0.0)
    added = (last.lifetime or 0.0) - (last.policy["lifetime"] or 0.0)
    limits = (
        last.lifetime,
        claim.policy.lifetime and claim.policy.lifetime + added,
        claim.ceilings.get("lifetime"),
    )
    limit = min(filter(None, limits), default=None)
    return Lifetime(limit, now, SavedLifetime(now, now - used, limit), kept=True)
