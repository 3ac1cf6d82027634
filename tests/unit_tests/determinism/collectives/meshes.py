"""Four ranks, split so that some group lacks global rank 0."""

import traceback

import pytest
import torch.distributed as dist

from megatron_det import register_backends

MESHES = {"2x2": [[0, 1], [2, 3]], "uneven": [[0], [1, 2, 3]]}
BACKENDS = ["gloo", "det_gloo"]


def own_group(mesh, backend, **options):
    register_backends()
    groups = [dist.new_group(ranks, backend=backend, **options) for ranks in MESHES[mesh]]
    return next(group for group in groups if isinstance(group, dist.ProcessGroup))


def check_each(checks):
    """Call each `check(group)` on each mesh and backend. Returns the tracebacks of those that failed."""
    failures = {}
    for mesh in MESHES:
        for backend in BACKENDS:
            group = own_group(mesh, backend)
            for check in checks:
                try:
                    check(group)
                except (AssertionError, pytest.fail.Exception):
                    failures[check.__name__, mesh, backend] = traceback.format_exc()
                else:
                    failures[check.__name__, mesh, backend] = None
    return failures


def on_each_mesh(checks):
    """Parametrise a test by the keys of `check_each`."""
    keys = [(check.__name__, mesh, backend) for check in checks for mesh in MESHES for backend in BACKENDS]
    return pytest.mark.parametrize("key", keys, ids="-".join)


def assert_passed(outcomes, key):
    for rank, failures in enumerate(outcomes):
        assert failures[key] is None, f"rank {rank}: {failures[key]}"
