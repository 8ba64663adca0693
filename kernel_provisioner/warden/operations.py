"""What a warden does for each request of ``protocol.control``."""

import logging
import math
import os
from functools import partial
from typing import assert_never

import msgspec

from ..errors import Code, SandboxError
from ..policy import check_ceiling
from ..policy.hosts import parse_rule
from ..protocol import control
from ..protocol.agent import CountProcesses
from ..protocol.base import Done
from ..protocol.checkpoints import Taken
from ..protocol.gates import AllowedHosts, ChangeRule, MeasureDisk
from ..system.logs import ignoring
from . import allowance, detaching
from .context import Context
from .control_socket import TakeOver
from .lifecycle import Ending, State, Stopped
from .limits import boot_time
from .sandbox import Sandbox

_GLANCE = 0.25  # Seconds that a status waits for a busy gate or guest, before it does without their figure.
_SHOWN_AS = {State.RESTARTING: State.BUSY, State.SAVING: State.IDLE}

_log = logging.getLogger(__name__)


class Operations:
    def __init__(self, sandbox: Sandbox) -> None:
        self.context: Context | None = None  # It is set once the kernel serves.
        self._sandbox = sandbox
        self._disk = 0

    async def answer(self, request: control.ToControlSocket) -> Done:
        if isinstance(request, control.GetStatus):
            return await self._status()
        _log.debug("Asked for %s.", type(request).__name__)
        context = self.context
        # A timeout is taken even after the end, because its cell is then told the reason.
        if not context or (
            context.lifecycle.ending and not isinstance(request, control.Kill | control.SetTimeout)
        ):
            raise SandboxError("That sandbox has ended. Restart its kernel.", code=Code.GONE)

        if isinstance(request, control.Allow | control.Revoke | control.ForwardPort | control.OpenStream):
            await context.checkpoints.resume()

        def record(action: str, **fields: str) -> None:
            context.recorder.record("policy", {"action": action, **fields})

        match request:
            case control.Kill():
                context.feed(Stopped(Ending.lost("killed", "Someone stopped this sandbox.", orderly=True)))
            case control.Allow(host) | control.Revoke(host):
                change = ChangeRule(
                    "allow" if isinstance(request, control.Allow) else "revoke",
                    str(parse_rule(host)),
                    isinstance(request, control.Revoke) and request.exact,
                )
                await context.sandbox.change_rule(context.claim, change)
                context.carried.rules.append(change)
                context.save_carried()
                record(change.action, host=change.host)
                return AllowedHosts(context.sandbox.allowed)
            case control.Extend(setting, seconds):
                _extend(context, setting, _positive(seconds))
                detaching.update_mark(context)
                record("extend", limit=setting, detail=f"{setting} +{seconds:g}s")
            case control.SetTimeout(request_id, seconds):
                check_ceiling(context.claim.ceilings, "cell_timeout", _positive(seconds))
                context.clocks.set_limit(request_id, seconds)
                record("timeout", limit="cell_timeout", detail=f"cell_timeout {seconds:g}s for the next cell")
            case control.Interrupt(request_id):
                context.clocks.interrupt(request_id)
            case control.NewTask():
                check_ceiling(context.claim.ceilings, "task_gap", 0)
                context.clocks.new_task()
                record("new_task", limit="task_timeout", detail="a new task begins")
            case control.ForwardPort():
                return context.ports.forward(request)
            case control.UnforwardPort(port):
                context.ports.unforward(port)
            case control.ListPorts():
                return await context.ports.listing()
            case control.OpenStream(name, logged):
                context.ports.calls.check_room()
                if logged:
                    record("process", detail=logged)
                return TakeOver(partial(context.ports.calls.join, name))
            case control.WatchQuestions():
                return await context.questions.watch(request)
            case control.AnswerQuestion():
                return await context.questions.answer(request, lambda rule: self.answer(control.Allow(rule)))
            case control.TakeCheckpoint(label, automatic):
                return Taken(await context.checkpoints.take(label, automatic))
            case control.RemoveCheckpoint(wanted):
                await context.checkpoints.remove(wanted)
            case control.Rewind(to, force):
                return await context.checkpoints.rewind(to, force)
            case control.Pause():
                checkpoint = await context.checkpoints.pause(
                    partial(detaching.mark, context, await self._status())
                )
                detaching.leave_if_unneeded(context)
                return Taken(checkpoint)
            case control.GetAllowance():
                return allowance.of(context)
            case control.Resume():
                await context.checkpoints.resume()
            case control.LogUndo():
                record(request.action, detail=request.detail[:1000])
            case _:
                assert_never(request)
        return Done()

    async def _status(self) -> control.Status:
        sandbox, context = self._sandbox, self.context
        ending = context.lifecycle.ending if context else None
        usage = (0, 0.0) if ending else sandbox.cgroup.usage()
        status = control.Status(None, State.POOLED, sandbox.prepared.isolation, None, os.getpid(), *usage)
        if context is None:
            return status
        state, processes = context.lifecycle.state, 0 if ending else None
        with ignoring(_log, "measure the disk", SandboxError):
            self._disk = (await sandbox.files.ask(MeasureDisk(), _GLANCE)).disk
        with ignoring(_log, "count the processes", SandboxError):
            processes = (
                0
                if ending or not sandbox.has_guest
                else (await sandbox.agent.ask(CountProcesses(), _GLANCE)).count
            )
        claim, policy, clocks = context.claim, context.claim.policy, context.clocks
        cells = [each for each in context.gate.running if each.cell]
        limit = clocks.limit(cells[-1]) if cells else None
        return msgspec.structs.replace(
            status,
            id=claim.id,
            state=_SHOWN_AS.get(state, state),
            reason=ending and ending.reason,
            project=claim.project,
            project_mode=policy.project_mode,
            notebook=claim.notebook,
            profile=policy.profile,
            labels=claim.labels,
            detached=context.detached,
            started=context.started,
            cell=context.recorder.cell,
            memory_limit=policy.memory,
            cpu=0.0 if ending else round(clocks.cpu, 3),
            cpu_limit=policy.cpus or sandbox.prepared.cpus,
            processes=processes,
            processes_limit=policy.processes,
            disk=self._disk,
            disk_limit=policy.disk,
            time_left=context.lifetime.left(boot_time()),
            expiring=context.lifetime.notice(boot_time()) is not None,
            task_left=clocks.task_timeout and max(0, clocks.task_timeout - clocks.task_used),
            cell_left=limit and max(0, limit - cells[-1].elapsed),
            allow_hosts=tuple(sandbox.allowed),
            ceilings=claim.ceilings,
            unlisted_hosts=policy.unlisted_hosts,
            boot=sandbox.boot,
            persisted=sandbox.layout.persisted,
            gpus=sandbox.prepared.gpus,
            unlisted_driver=sandbox.prepared.unlisted_driver,
            weaker=tuple(sandbox.weaker),
            outputs=policy.outputs,
            checkpoints="off" if context.checkpoints.refusal else policy.checkpoints,
            checkpoints_note=context.checkpoints.refusal or context.checkpoints.skipped,
        )


def _positive(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise SandboxError("The time must be a positive number of seconds.")
    return seconds


def _extend(context: Context, setting: control.TimeLimit, seconds: float) -> None:
    def check(limit: float | None) -> None:
        if limit is not None:
            check_ceiling(context.claim.ceilings, setting, limit + seconds)

    clocks, lifetime = context.clocks, context.lifetime
    if setting == "lifetime":
        check(lifetime.limit)
        lifetime.limit = lifetime.limit and lifetime.limit + seconds
    elif setting == "task_timeout":
        check(clocks.task_timeout)
        clocks.extend_task(seconds)
    elif cells := [each for each in context.gate.running if each.cell and not each.stop]:
        check(clocks.limit(cells[-1]))
        cells[-1].extra += seconds
    else:
        raise SandboxError("No cell is running.")
