"""Runs one load on several proxies in short turns.

A shared machine's speed changes within seconds. Loads that ran one after another would each meet
another speed, so they all start together and are stopped and continued in turn.
"""

import os
import signal
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from statistics import median

from benchmarks.loads import Load
from benchmarks.measure import cpu_seconds
from benchmarks.peers import Peer

TURN_SECONDS = 0.15


class Costs:
    """CPU seconds for one unit of work, by peer, in each round."""

    def __init__(self, rounds: list[dict[str, float]]) -> None:
        self._rounds = rounds
        self.names = sorted(rounds[0], key=lambda name: (name != "Caddy", name))

    def of(self, name: str) -> float:
        return median(costs[name] for costs in self._rounds)

    def ratio(self, name: str, to: str) -> float:
        return median(costs[name] / costs[to] for costs in self._rounds)


def interleaved(peers: Mapping[str, Peer], load: Load, rounds: int = 5) -> Costs:
    """One more round comes first, to warm up."""
    return Costs([_round(peers, load) for _ in range(rounds + 1)][1:])


def together(peers: Mapping[str, Peer], load: Load, rounds: int = 3) -> Costs:
    """For a load so light that the proxies need no turns."""

    def cost(peer: Peer) -> float:
        before, units = cpu_seconds(peer.pid), load(peer)
        return (cpu_seconds(peer.pid) - before) / units

    with ThreadPoolExecutor() as pool:
        return Costs(
            [dict(zip(peers, pool.map(cost, peers.values()), strict=True)) for _ in range(rounds)]
        )


def _round(peers: Mapping[str, Peer], load: Load) -> dict[str, float]:
    forks, running, costs = get_context("fork"), {}, {}
    try:
        for name, peer in peers.items():
            units, sender = forks.Pipe(duplex=False)
            process = forks.Process(target=_work, args=(load, peer, sender))
            process.start()
            sender.close()
            assert process.pid is not None
            os.waitpid(process.pid, os.WUNTRACED)
            running[name] = process.pid, units, cpu_seconds(peer.pid)
        while running:
            for name, (group, units, before) in list(running.items()):
                os.killpg(group, signal.SIGCONT)
                if not units.poll(TURN_SECONDS):
                    os.killpg(group, signal.SIGSTOP)
                    _until_idle(peers[name].pid)
                    continue
                # A load that met a wrong answer has printed it and sent nothing: EOFError.
                costs[name] = (cpu_seconds(peers[name].pid) - before) / units.recv()
                del running[name]
    finally:
        for group, _, _ in running.values():
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
    return costs


def _until_idle(pid: int) -> None:
    """mitmproxy takes most of a turn to finish what is in flight, on the next proxy's core."""
    for _ in range(200):
        before = cpu_seconds(pid)
        time.sleep(0.004)
        if cpu_seconds(pid) - before < 0.001:
            return


def _work(load: Load, peer: Peer, units: Connection) -> None:
    os.setpgrp()  # So that a program which the load starts takes the same turns.
    os.kill(os.getpid(), signal.SIGSTOP)
    units.send(load(peer))
