"""Process groups that can be destroyed and made again, as RL trainers do to free memory for a rollout."""

import contextlib
import functools

import torch.distributed as dist

_wrappers = []


class ReloadableGroup(dist.ProcessGroup):
    """Megatron keeps this, while the group inside it comes and goes."""

    def __init__(self, make):
        self.make, self.group = make, make()
        super().__init__(self.group.rank(), self.group.size())
        _wrappers.append(self)

    def __getattr__(self, name):
        return getattr(self.group, name)


def _unwrapping(function):
    def inner(value):
        return value.group if isinstance(value, ReloadableGroup) else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(inner, args), **{name: inner(value) for name, value in kwargs.items()})

    return call


def install():
    """Wrap each new group that spans all ranks, which is enough for data parallelism."""
    new_group = dist.new_group

    def wrapped(ranks=None, **options):
        make = functools.partial(new_group, ranks, **options)
        return ReloadableGroup(make) if len(ranks) == dist.get_world_size() > 1 else make()

    dist.new_group = wrapped
    queries = "get_rank get_world_size get_backend get_global_rank get_process_group_ranks"
    calls = "all_reduce all_gather all_gather_object broadcast barrier _coalescing_manager"
    for name in f"{queries} {calls}".split():
        setattr(dist, name, _unwrapping(getattr(dist, name)))


@contextlib.contextmanager
def released():
    dist.barrier()
    for wrapper in _wrappers:
        dist.destroy_process_group(wrapper.group)
        wrapper.group = None
    yield
    for wrapper in _wrappers:
        wrapper.group = wrapper.make()
