"""Two nodes of four ranks, each with a network namespace and a host name of its own, joined by a veth pair."""

import ctypes
import multiprocessing
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_det import register_backends
from megatron_det.collectives.settings import NODE_VARIABLE

from .reference import expected_sum, operands, raw

NEW_NETWORK, NEW_HOST_NAME = 0x40000000, 0x04000000
ROWS, REPEATS = operands(8, 1024), 1024


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0


@pytest.fixture
def namespaces():
    names = [f"megatron-det-{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        if not (
            all(ip(f"netns add {name}") for name in names)
            and ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        ):
            pytest.skip("needs the right to create network namespaces and a veth pair")
        for node, name in enumerate(names):
            for step in (f"address add 192.0.2.{node + 1}/24 dev wire", "link set wire up", "link set lo up"):
                assert ip(f"-n {name} {step}")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def transmitted():
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line)
    return int(line.partition(":")[2].split()[8])


def _rank(rank, namespace, store, answers):
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{namespace}") as handle:
        assert libc.setns(handle.fileno(), NEW_NETWORK) == libc.unshare(NEW_HOST_NAME) == 0
    socket.sethostname(namespace)
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    torch.set_num_threads(1)
    register_backends()
    dist.init_process_group("det_gloo", store=dist.FileStore(store, 8), rank=rank, world_size=8)
    os.environ[NODE_VARIABLE] = "1"
    sent = []
    for group in (dist.group.WORLD, dist.new_group()):
        data = ROWS[rank].repeat(REPEATS)
        before = transmitted()
        dist.barrier()
        dist.all_reduce(data, group=group)
        dist.barrier()
        sent.append((transmitted() - before) / data.nbytes)
        dist.barrier()
        assert raw(data) == raw(expected_sum(ROWS)) * REPEATS
    answers.put(sent)
    dist.destroy_process_group()


def test_an_all_reduce_sends_its_size_out_of_each_node_by_the_interfaces_counter(namespaces, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megatron_det.launch._preload"])
    answers, store = context.Queue(), str(tmp_path / "store")
    ranks = [
        context.Process(target=_rank, args=(rank, namespaces[rank // 4], store, answers)) for rank in range(8)
    ]
    try:
        for process in ranks:
            process.start()
        for _ in ranks:
            detected, in_one_level = answers.get(timeout=120)
            assert 1 <= detected <= 1.1 and in_one_level >= 4
    finally:
        for process in ranks:
            process.kill()
            process.join()
