"""Checks that the nodes of a job reach each other as Gloo needs, and measures the link between them."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import psutil
import torch.distributed as dist

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.topology import Topology
from lightning_diloco.command.check.findings import Findings, Speed
from lightning_diloco.patches import do_nothing
from lightning_diloco.tasks import Task, side_by_side
from lightning_diloco.tuning.probes import measure_link

# Nodes may take this much longer than others to start Python.
_START_SECONDS = 30.0
_CONNECT_SECONDS = 4.0
_MOST_BYTES = 2**26
_CHOOSE_INTERFACE = "Set GLOO_SOCKET_IFNAME to the interface that reaches the other nodes"


class Launch(NamedTuple):
    """This task's place in a job. One task of each node takes part, or every task if there is only one node."""

    # None for a task that doesn't take part.
    number: int | None
    size: int
    address: str
    port: int

    @staticmethod
    def from_environment() -> "Launch":
        variables = os.environ
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= variables.keys():
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE"
            main = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        elif "SLURM_STEP_NUM_NODES" in variables:
            # Lightning's own choice of address and port is the one that a run will use.
            from lightning.fabric.plugins.environments import SLURMEnvironment

            names = "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_STEP_NUM_NODES"
            main = (slurm := SLURMEnvironment()).main_address, slurm.main_port
        else:
            raise ValueError(
                "Name a bucket or a folder to check, or start `check` on every node with srun or torchrun."
            )
        rank, size, local_rank, node, nodes = (int(variables.get(name, 0)) for name in names)
        if size < 2:
            raise ValueError("A link has two ends, and this job has one task. Start `check` on at least two nodes.")
        return Launch(None if local_rank else node, nodes, *main) if nodes > 1 else Launch(rank, size, *main)


class _Node(NamedTuple):
    host: str
    interface: str
    address: str
    port: int
    # Why the node can't listen, if it can't.
    problem: str = ""

    def describe(self, number: int) -> str:
        return f"node {number} ({self.host}, {self.address} on {self.interface})"


def check_link(launch: Launch, findings: Findings) -> Speed | None:
    """Return the speed of the slowest node, or None if the nodes don't all reach each other."""
    assert launch.number is not None
    main = f"{launch.address}:{launch.port}"
    connecting = Task(partial(_open_store, launch))
    if not connecting.join(_START_SECONDS) or connecting.exception():
        findings.is_cut_off = True
        remedy = "Check that the first node runs, that the port is free, and that no firewall blocks it."
        findings.add("rendezvous", f"{socket.gethostname()} can't reach the first node at {main}. {remedy}", ok=False)
        return None
    store = connecting.result()
    try:
        with _listening() as own:
            _check_reach(launch, store, own, findings)
        return None if findings.problems else _measure(launch, store, findings)
    except RuntimeError as error:  # how torch reports a lost store or peer
        findings.is_cut_off = True
        findings.add("connection", f"{str(error).splitlines()[0]} See the other nodes' output.", ok=False)
        return None


def _open_store(launch: Launch) -> dist.Store:
    is_host = launch.number == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    timeout = timedelta(seconds=_START_SECONDS)
    store = dist.TCPStore(launch.address, launch.port, is_master=is_host, timeout=timeout, wait_for_workers=False)
    return dist.PrefixStore("diloco-check", store)


def _gather(launch: Launch, store: dist.Store, name: str, value: object) -> dict[int, list]:
    """Post a value, and return those of the nodes that post theirs in time."""
    keys = [f"{name}/{number}" for number in range(launch.size)]
    store.set(f"{name}/{launch.number}", json.dumps(value))
    with suppress(dist.DistStoreError):
        store.wait(keys)
    return {number: json.loads(store.get(key)) for number, key in enumerate(keys) if store.check([key])}


def _check_reach(launch: Launch, store: dist.Store, own: _Node, findings: Findings) -> None:
    nodes = {number: _Node(*fields) for number, fields in _gather(launch, store, "node", own).items()}
    findings.figures["nodes"] = [node._asdict() for node in nodes.values()]
    for number in range(launch.size):
        if number not in nodes:
            main = f"{launch.address}:{launch.port}"
            findings.add(f"node {number}", f"It did not reach {main}. Check that it runs, and its firewall.", ok=False)
        else:
            node = nodes[number]
            found = node.problem or f"{node.host} uses the interface {node.interface}, {node.address}"
            findings.add(f"node {number}", found, ok=not node.problem)
    if not findings.problems:
        attempts = side_by_side((partial(_try_connecting, node) for node in nodes.values()), 32)
        by_node = _gather(launch, store, "reach", list(attempts))
        for source, errors in by_node.items():
            for target, error in enumerate(errors):
                if error:
                    ends = f"{nodes[source].describe(source)} can't reach {nodes[target].describe(target)}"
                    findings.add("reach", f"{ends}: {error}. {_CHOOSE_INTERFACE}, and open all its ports.", ok=False)
    if not findings.problems:
        findings.add("reach", f"all {launch.size} reach each other")
        return
    # The store ends with the first node, which must therefore stay until the others have read it.
    store.set(f"done/{launch.number}", "yes")
    with suppress(dist.DistError):
        store.wait([f"done/{number}" for number in nodes if launch.number == 0], timedelta(seconds=_CONNECT_SECONDS))


@contextmanager
def _listening() -> Iterator[_Node]:
    """Listen where Gloo would: on the interface that is named, or at the address of the host's name, or on loopback."""
    host = socket.gethostname()
    addresses = {
        name: [each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
        for name, found in psutil.net_if_addrs().items()
    }
    if named := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        candidates = addresses.get(named, [])
    else:
        candidates = [*_addresses_of(host), "127.0.0.1"]
    for address in candidates:
        with suppress(OSError):
            listener = socket.create_server(
                (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=1024
            )
            break
    else:
        usable = ", ".join(name for name, found in addresses.items() if found)
        yield _Node(
            host, named, "", 0, f"{host} has no interface {named} with an address. {_CHOOSE_INTERFACE}: {usable}."
        )
        return
    with listener:
        interface = next((name for name, found in addresses.items() if address in found), "lo")
        yield _Node(host, interface, address, listener.getsockname()[1])


def _addresses_of(host: str) -> list[str]:
    with suppress(OSError):
        return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return []


def _try_connecting(node: _Node) -> str:
    """Return why a node's listener can't be reached, or an empty string."""
    try:
        socket.create_connection((node.address, node.port), _CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or "no answer"
    return ""


def _measure(launch: Launch, store: dist.Store, findings: Findings) -> Speed:
    timeout = timedelta(seconds=2 * _START_SECONDS)
    dist.init_process_group("gloo", timeout=timeout, world_size=launch.size, rank=launch.number or 0, store=store)
    topology = Topology(world_size=launch.size)
    groups = Groups(topology, timeout=timeout, inner_backend="gloo", fingerprint=0, explain=do_nothing)
    try:
        speed = Speed(*measure_link(groups, groups.connections(Settings.outer_connections), _MOST_BYTES))
    finally:
        groups.close()
        dist.destroy_process_group()
    figures = {"bandwidth_mbit": 8e-6 * speed.bytes_per_second, "latency_ms": 1000 * speed.round_trip_seconds}
    findings.figures |= figures
    findings.add(
        "speed", "{bandwidth_mbit:,.0f} Mbit/s each way, a round trip of {latency_ms:,.1f} ms".format(**figures)
    )
    return speed
