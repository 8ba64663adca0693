"""The warden's connections to one sandbox's parts: its gates, its agent and its kernel."""

import asyncio
import logging
import os
import shlex
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..backends.cgroups import Cgroup
from ..errors import SandboxError
from ..gates.channels.kernel import CHANNELS, Kernel
from ..gates.channels.messages import Message
from ..gates.network.streams import together
from ..ipc.link import Link
from ..policy import check_ceiling
from ..policy.environment import variables
from ..protocol import agent, gates
from ..protocol.checkpoints import GateTables
from ..protocol.launch import Claim, Order
from ..protocol.worker import Clear, DescribeTools, LayOut, Prepared, ReconnectGuest, ReleaseGuest, Restore
from ..sanitize import CAVEAT, guest_environment
from ..system.logs import ignoring
from .agent_link import AgentLink
from .mounts import offline_variables
from .worker import Worker

# The cgroup's limit on tasks is a backstop, and reaching it kills gVisor. The runtime needs threads of its
# own and a few for each of the guest's, which get a clean EAGAIN at the lower limit inside.
_HOST_TASKS, _HOST_TASKS_EACH = 256, 4
_DEATH = 1.0  # Seconds for a killed machine to go, after which a gate is taken to be holding it up.
_FLUSH = 5.0  # Seconds for a gate, or an orderly guest, to write out what it holds.

_log = logging.getLogger(__name__)


class Sandbox:
    """It has no guest until ``start``, and none again after ``clear``."""

    kernel: Kernel
    info: Message

    def __init__(self, order: Order, prepared: Prepared, worker: Worker, cgroup: Cgroup, state: Path) -> None:
        self.prepared, self.worker, self.cgroup = prepared, worker, cgroup
        self.patience = prepared.patience
        self.restored, self.dead = asyncio.Event(), asyncio.Event()
        self.has_guest = False
        self.emptied = False  # The agent says that it is the guest's last process.
        self.is_unsaved = False  # The guest was asked to write out its scratch disk, and did not finish.
        self.allowed: list[str] = []
        self.user_files: list[str] = []
        self.weaker = [*filter(None, [prepared.caveat]), *cgroup.weaker.values()]
        self.boot = "cold" if prepared.cold else "snapshot"
        self.agent = AgentLink()
        self._order, self._state = order, state
        self._disk: list[int] = []
        self.balloon: socket.socket | None = None

    def start(self, checkpoint: str | None = None) -> None:
        """Begin the restore, of the snapshot or of an unpacked checkpoint. That one waits for ``release``."""
        restored = self.worker.call(Restore(checkpoint))
        self.has_guest, self.dead, self._broken = True, asyncio.Event(), asyncio.Event()
        self._charged = 0
        self._reported: int | None = None
        fds = dict(zip(restored.names, restored.fds, strict=True))
        self._died = fds.pop("died")
        ends = {name: socket.socket(fileno=fd) for name, fd in fds.items()}
        for each in ends.values():
            each.setblocking(False)
        self._ports = {name: ends[name] for name in CHANNELS}
        self.forwarded = ends["forward"]  # The listener that the guest dials for a forwarded port.
        self.has_monitor = "monitor" in ends
        self.balloon = ends.get("balloon")
        # The exec monitor speaks the gates' protocol too.
        names = {"files": "files gate", "network": "network gate", "monitor": "command trace"}
        self.gates: list[Link[gates.FromGate]] = [
            Link(ends[key], name, gates.FromGate) for key, name in names.items() if key in ends
        ]
        self.files, self.network = self.gates[:2]
        if not checkpoint:
            self.agent.connect(ends["agent"])

    def report_to(
        self,
        from_gate: Callable[[gates.FromGate], None],
        from_agent: Callable[[agent.FromAgent], None],
        on_end: Callable[[SandboxError], None],
    ) -> None:
        self._from_gate, self._from_agent, self._on_end = from_gate, from_agent, on_end

    def watch(self) -> None:
        def on_death() -> None:
            loop.remove_reader(self._died)
            self.dead.set()
            self._on_broken(SandboxError(f"{self.prepared.title} has ended."))

        for gate in self.gates:
            gate.watch(self._from_gate, self._on_broken)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._died, on_death)

    def _on_broken(self, error: SandboxError) -> None:
        if not self._broken.is_set():
            self._cause = error
            self._broken.set()
        self._on_end(error)

    async def until_broken(self) -> None:
        """Raises once a part of the sandbox has gone away."""
        await self._broken.wait()
        raise self._cause

    def connect_agent(self, fd: int) -> None:
        self.agent.close()
        self.agent.connect(socket.socket(fileno=fd))
        self.agent.watch(self._from_agent, self._on_broken)

    def expect_cut(self) -> None:
        """The agent's stream may end now, and that is no loss. ``reconnect`` must follow."""
        self.agent.watch(self._from_agent, lambda _: None)

    async def reconnect(self) -> None:
        self.agent.close()  # If the save failed before it cut the stream, this tells the agent to dial.
        self.connect_agent(self.worker.call(ReconnectGuest()).fds[0])

    def release(self) -> None:
        self.connect_agent(self.worker.call(ReleaseGuest()).fds[0])

    async def resume(self) -> None:
        """Wake the snapshot's guest. A claim may begin once ``restored`` is set, well before this returns."""
        self.watch()
        self.agent.watch(self._from_agent, self._on_broken)
        greeting = self.agent.request(agent.Hello())
        resuming = self.agent.request(agent.Resume(time.time(), os.urandom(32).hex()))
        await self.agent.within(self.patience, greeting)
        self.restored.set()
        await together(self.agent.within(self.patience, resuming), self._accept_kernel())

    async def accept_channels(self) -> None:
        self.kernel = await Kernel.accept(self._ports)

    async def _accept_kernel(self) -> None:
        try:
            async with asyncio.timeout(self.patience):
                await self.accept_channels()
                self.info = await self.kernel.introduce()
        except TimeoutError:
            raise SandboxError("The kernel in the sandbox does not answer.") from None

    def rehearse(self) -> None:
        """Run the code of a claim while in the pool: a restored guest's first touch of each page is slow."""
        if self.has_guest:  # A warden that waits for a checkpoint has none yet.
            self.agent.request(agent.Rehearse())
            self.kernel.rehearse()

    def lay_out(self, claim: Claim, scratch: str) -> None:
        """Put the limits in force, and find what the claim comes to among the host's files."""
        policy = claim.policy
        claim.remedies.use()
        if policy.outputs == "unfiltered" and CAVEAT not in self.weaker:
            self.weaker.append(CAVEAT)
        tasks = policy.processes and _HOST_TASKS + _HOST_TASKS_EACH * policy.processes
        self.cgroup.limit(memory=policy.memory, cpus=policy.cpus, tasks=tasks)
        self.layout = layout = self.worker.call(LayOut(claim, scratch))
        self._disk = layout.fds
        self._shares = {str(number): share for number, share in enumerate(layout.shares)}

    def claim_gates(self, claim: Claim, growth: int, tables: GateTables | None = None) -> None:
        """Set the gates to work. The guest knows nothing of it yet."""
        policy, layout, state = claim.policy, self.layout, self._state
        folders = layout.environments, str(state / "undo" / claim.id), str(state)
        for_notes = self._order.home, claim.remedies
        aliases = tuple(place for _, place in layout.aliases)
        sharing = gates.ClaimFiles(
            claim.id, policy, self._shares, *folders, growth, claim.debug, *for_notes, aliases
        )
        self._sharing = self.files.request(replace(sharing, tables=tables.files.tables if tables else ""))
        user = claim.environ, self._order.home, self._order.python
        shared = [share.path for share in layout.shares if share.area != "scratch"]
        places = claim.project, tuple(layout.environments)
        bounds = claim.ceilings.get("allow_hosts"), claim.remedies
        routing = gates.ClaimNetwork(
            claim.id, policy, *user, shared, claim.granted, claim.debug, *places, *bounds
        )
        self._routing = self.network.request(replace(routing, tables=tables and tables.network))
        described = self.worker.call(DescribeTools(claim))
        self._tools, self.user_files = described.tools, described.sources

    async def await_gates(self, claim: Claim, changes: list[gates.ChangeRule]) -> None:
        await self.files.within(self.patience, self._sharing)
        self.routing = await self.network.within(self.patience, self._routing)
        self.allowed = list(claim.policy.allow_hosts)
        for change in changes:
            with ignoring(_log, "repeat a change of hosts", SandboxError):  # The policy has changed since.
                await self.change_rule(claim, change)

    async def claim_guest(self, claim: Claim) -> None:
        """After ``await_gates``, have the agent put the kernel in its project."""
        network = self.routing
        session = {"JPY_SESSION_NAME": claim.notebook} if claim.notebook else {}
        env = session | guest_environment(claim.policy.outputs) | variables(claim.policy, claim.environ)
        env = offline_variables(self.layout.shares, claim.policy, self.allowed) | env
        env |= self._tools.env | network.env | {"PWD": claim.cwd}
        env.pop("LD_LIBRARY_PATH", None)  # The kernel has it from its start, with a GPU's libraries added.
        request = agent.ClaimGuest(
            shares=[(name, share.target) for name, share in self._shares.items() if not share.direct],
            aliases=self.layout.aliases,
            image_paths=self.layout.image_paths,
            machine=replace(self.layout.machine, time=time.time()),
            restarted=claim.restart or self.layout.persisted is not None,
            network=network.guest,
            cwd=claim.cwd,
            env=env,
            umask=claim.umask,
            processes=claim.policy.processes,
            tools=self._tools,
            arguments=claim.arguments,
        )
        moving = self.agent.request(request)
        self.files.request(gates.MeasureDisk())  # The first cell would otherwise wait for this.
        try:
            if (await self.agent.within(self.patience, moving)).cold:
                self.kernel.close()
                await self._accept_kernel()
        except SandboxError as error:
            if self.layout.persisted is None:
                raise
            clear = f"jupyter sandbox persist clear {shlex.quote(claim.project or '')}"
            raise SandboxError(
                f"{str(error).rstrip('.')}. If what earlier kernels left is the cause, `{clear}` removes it."
            ) from error

    async def change_rule(self, claim: Claim, change: gates.ChangeRule) -> None:
        if change.action == "allow":
            check_ceiling(claim.ceilings, "allow_hosts", change.host)
        self.allowed = (await self.network.ask(change, self.patience)).allow_hosts

    def charge_scratch(self, reported: int | None = None) -> None:
        """Count a microVM's scratch disk. Its file never shrinks, so the guest reports what it really holds.

        A lie gains nothing: the disk's size bounds scratch space, and the files gate bounds the project.
        """
        if not self.has_guest:
            return
        if reported is not None:
            self._reported = reported
        used = sum(os.fstat(fd).st_blocks * 512 for fd in self._disk)
        if (used := used if self._reported is None else min(used, self._reported)) != self._charged:
            self._charged = used
            self.files.request(gates.ChargeDisk(used))

    async def destroy(self, orderly: bool) -> None:
        if self.has_guest:
            await self._end_guest(orderly)
        self.worker.kill()

    async def clear(self, why: str) -> None:
        """End the guest and the gates, and keep the worker. ``why`` answers later requests to the agent."""
        if self.has_guest:
            with suppress(AttributeError):  # A restore may fail before it has a kernel.
                self.kernel.close()
            await self._end_guest(orderly=False)
            self.has_guest = False
            asyncio.get_running_loop().remove_reader(self._died)
            while self._ports:
                self._ports.popitem()[1].close()
            for fd in (self._died, *self._disk):
                os.close(fd)
            self._disk = []
            if self.balloon:
                self.balloon.close()
        self.agent.close(why)
        self.worker.call(Clear())

    async def _end_guest(self, orderly: bool) -> None:
        """The gates end after it, and their last records still arrive."""
        if orderly and not self.has_monitor:
            self.is_unsaved = True
            with ignoring(_log, "write out the scratch disk", SandboxError):
                await self.agent.ask(agent.CloseGuest(), _FLUSH)
                self.is_unsaved = False
        self.worker.kill_guest()
        # What the guest's processes changed in mapped files reaches the files gate as they die.
        is_empty = self.emptied and self.has_monitor
        with suppress(TimeoutError):
            await asyncio.wait_for(self.dead.wait(), 0 if is_empty else _DEATH)
        patience = _FLUSH if is_empty or self.dead.is_set() else _DEATH / 2
        # The exec monitor closes last, so that each command that got through a gate is logged.
        for links in (self.gates[:2], self.gates[2:]):
            await asyncio.gather(
                *(each.ask(gates.Close(), patience) for each in links), return_exceptions=True
            )
        for gate in self.gates:
            gate.close()
        self.agent.close()
