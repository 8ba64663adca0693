"""What the parts of a warden share once it has taken up a claim."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..gates.channels.gate import ChannelsGate
from ..protocol.launch import Claim
from .carried import Carried
from .checkpoints import Checkpoints
from .clocks import Clocks, Lifetime
from .lifecycle import Event, Lifecycle
from .ports import Ports
from .questions import Questions
from .recorder import Recorder
from .sandbox import Sandbox


@dataclass
class Context:
    claim: Claim
    sandbox: Sandbox
    recorder: Recorder
    lifetime: Lifetime
    lifecycle: Lifecycle  # Only ``feed`` changes it.
    feed: Callable[[Event], None]
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]  # If the task fails, the sandbox ends.
    carried: Carried
    save_carried: Callable[[], None]
    state: Path
    started: float = field(default_factory=time.time)
    early_notes: list[str] = field(default_factory=list)  # About code that ran as the kernel started.
    detached: bool = False
    questions: Questions = field(init=False)
    checkpoints: Checkpoints = field(init=False)
    # These exist once ``lifecycle.served`` is true.
    clocks: Clocks = field(init=False)
    gate: ChannelsGate = field(init=False)
    ports: Ports = field(init=False)

    def __post_init__(self) -> None:
        self.detached = self.claim.detached
        self.questions = Questions(lambda: self.sandbox.network, self.recorder)
        self.checkpoints = Checkpoints(self)
