"""Writes and reads scattered pages of another process through NIXL, and checks them.

The argument is the pages' memory: host or cuda. Prints the microseconds for one write, and for one read.
"""

import os
import random
import sys
import time
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection

from nixl import nixl_agent, nixl_agent_config

PAGE = 4096
PAGES = 10_000
REGION_PAGES = 3 * PAGES
TRANSFERS = 10

IS_ON_GPU = sys.argv[1] == "cuda"
MEMORY = "VRAM" if IS_ON_GPU else "DRAM"
arrays = import_module("cupy" if IS_ON_GPU else "numpy")

# Each has an address, a length and a device.
Pages = list[tuple[int, int, int]]


class Side:
    """An agent on one processor, with a registered region and its scattered pages."""

    def __init__(self, cpu: int) -> None:
        os.sched_setaffinity(0, {cpu})
        self.agent = nixl_agent(f"cpu{cpu}", nixl_agent_config(enable_prog_thread=False))
        self.region = arrays.full((REGION_PAGES, PAGE // 8), -1, dtype=arrays.int64)
        start = self.region.data.ptr if IS_ON_GPU else self.region.ctypes.data
        self.agent.register_memory([(start, self.region.nbytes, 0, "")], MEMORY)
        self.indices = random.Random(cpu).sample(range(REGION_PAGES), PAGES)
        self.pages = [(start + index * PAGE, PAGE, 0) for index in self.indices]
        self.fill(-1)

    def fill(self, values: object) -> None:
        self.region[self.indices] = values
        if IS_ON_GPU:
            arrays.cuda.Device().synchronize()

    def check(self) -> None:
        """Each page must hold its place in the list."""
        if (self.region[self.indices] != arrays.arange(PAGES)[:, None]).any():
            raise SystemExit("a page has the wrong bytes")


def serve(initiator: Connection) -> None:
    side = Side(0)
    initiator.send((side.agent.get_agent_metadata(), side.pages))
    while not initiator.poll():
        side.agent.get_new_notifs()
    side.check()


def time_transfers(side: Side, operation: str, peer: str, pages: Pages) -> float:
    agent = side.agent
    lists = [agent.get_xfer_descs(it, MEMORY) for it in (side.pages, pages)]
    handle = agent.initialize_xfer(operation, *lists, peer)
    for count in (2, TRANSFERS):  # The first are a warm-up.
        start = time.perf_counter()
        for _ in range(count):
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise SystemExit(f"a transfer has ended as {state}")
    return (time.perf_counter() - start) * 1e6 / TRANSFERS


def main() -> None:
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    target = context.Process(target=serve, args=(theirs,), daemon=True)
    target.start()
    theirs.close()
    side = Side(1)
    metadata, pages = ours.recv()
    peer = side.agent.add_remote_agent(metadata)
    side.fill(arrays.arange(PAGES)[:, None])
    write = time_transfers(side, "WRITE", peer, pages)
    side.fill(-1)
    read = time_transfers(side, "READ", peer, pages)
    side.check()
    ours.send(None)
    target.join()
    if target.exitcode != 0:
        raise SystemExit("the target has failed")
    print(write, read)


if __name__ == "__main__":
    main()
