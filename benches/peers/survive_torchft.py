"""How long torchft's replicas pause when one of three is killed, and when another joins.

    survive_torchft.py default|short

It prints the two pauses in seconds, as JSON. `short` cuts torchft's timeouts to a second or two.
torchft listens on every interface, so start this in a network namespace that has only loopback.
"""

import itertools
import json
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

LIGHTHOUSE = "127.0.0.1:29510"
TIMEOUT_SECONDS = {"default": 60, "short": 2}
LIGHTHOUSE_FLAGS = {
    "default": [],
    "short": ["--heartbeat_timeout_ms=1000", "--join_timeout_ms=100"],
}
STEPS_TO_SETTLE = 30
DEADLINE_SECONDS = 120


def train(name: str, settings: str) -> None:
    """One replica, of about as many weights as distkit's side has. It prints a line per step."""
    import torch
    import torchft

    model = torch.nn.Sequential(
        torch.nn.Linear(128, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 128)
    )
    adamw = torch.optim.AdamW(model.parameters())

    def save() -> list[Any]:
        return [model.state_dict(), adamw.state_dict()]

    def load(state: list[Any]) -> None:
        model.load_state_dict(state[0])
        adamw.load_state_dict(state[1])

    timeout = timedelta(seconds=TIMEOUT_SECONDS[settings])
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout),
        load_state_dict=load,
        state_dict=save,
        min_replica_size=2,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=name,
        hostname="127.0.0.1",
    )
    optimizer = torchft.Optimizer(manager, adamw)
    while True:
        step = manager.current_step()
        optimizer.zero_grad()
        model(torch.randn(32, 128)).square().mean().backward()
        # The hook of torchft 0.2.0's DistributedDataParallel fails an assertion after some kills.
        for work in [manager.allreduce(weight.grad) for weight in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() != step:
            print("step", flush=True)


class Replica:
    """A replica's process, and the times of its steps."""

    def __init__(self, name: str, settings: str) -> None:
        command = [sys.executable, __file__, settings, name]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.steps: list[float] = []
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        for line in self.process.stdout or []:
            if line == b"step\n":
                self.steps.append(time.monotonic())

    def settle(self) -> None:
        """Waits until it has taken some more steps."""
        goal = len(self.steps) + STEPS_TO_SETTLE
        deadline = time.monotonic() + DEADLINE_SECONDS
        while len(self.steps) < goal:
            if time.monotonic() > deadline:
                raise TimeoutError("a replica takes no steps")
            time.sleep(0.02)

    def take_longest_pause(self) -> float:
        """The longest time between two steps since the last call."""
        steps = self.steps.copy()
        del self.steps[: len(steps) - 1]
        return max(later - earlier for earlier, later in itertools.pairwise(steps))


def measure(settings: str) -> dict[str, float]:
    program = Path(sys.executable).with_name("torchft_lighthouse")
    flags = [f"--bind={LIGHTHOUSE}", "--min_replicas=2", *LIGHTHOUSE_FLAGS[settings]]
    lighthouse = subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL)
    replicas: list[Replica] = []
    try:
        replicas.extend(Replica(name, settings) for name in "abc")
        survivor, victim, _ = replicas
        for replica in replicas:
            replica.settle()
        survivor.take_longest_pause()

        victim.process.kill()
        survivor.settle()
        killed = survivor.take_longest_pause()

        replicas.append(Replica("d", settings))
        replicas[-1].settle()
        return {"kill": killed, "join": survivor.take_longest_pause()}
    finally:
        for process in [lighthouse, *(replica.process for replica in replicas)]:
            process.kill()
            process.wait()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(name=sys.argv[2], settings=sys.argv[1])
    else:
        print(json.dumps(measure(sys.argv[1])))
