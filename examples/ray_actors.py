"""DDP in Ray actors, on one machine. Ray stops its actors without warning, so each calls `detach` at its end.

megatron-det verify -- python examples/ray_actors.py
"""

import os
import socket
import tempfile
from pathlib import Path

# Ray stays on the loopback address and reports no usage. Even so, it asks the cloud's metadata service where it
# runs, unless its home folder has a cluster file.
home = tempfile.TemporaryDirectory()
Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(
    HOME=home.name,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    GLOO_SOCKET_IFNAME="lo",
)

import ray  # noqa: E402

RANKS = 3


@ray.remote(num_cpus=0)
class Worker:
    def train(self, rank, port):
        import torch
        import torch.distributed as dist

        import megatron_det

        megatron_det.attach("--deterministic-collectives")
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
        torch.manual_seed(0)
        model = self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        data = torch.Generator().manual_seed(rank)
        for _ in range(5):
            x = torch.randn(16, 32, generator=data)
            loss = (model(x).squeeze() - x.sum(dim=1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        megatron_det.detach()
        return loss.item()


with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
# A cluster that is already running does not inherit this process's variables.
variables = {name: value for name, value in os.environ.items() if name.startswith("MEGATRON_DET_")}
ray.init(
    "local",
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=100 * 2**20,
    runtime_env={"env_vars": variables},
    _node_ip_address="127.0.0.1",
)
workers = [Worker.remote() for _ in range(RANKS)]
print(ray.get([worker.train.remote(rank, port) for rank, worker in enumerate(workers)]))
ray.shutdown()
