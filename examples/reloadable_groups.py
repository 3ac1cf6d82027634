"""Process groups that can be destroyed and made again, as RL trainers do to free memory for a rollout."""

import contextlib
import functools

import torch.distributed as dist

SMALLEST = 2  # a smaller group holds no memory that is worth freeing
made = []  # for each group, how to make it again, and its wrapper on the ranks that it has


class ReloadableGroup(dist.ProcessGroup):
    """Megatron keeps this, while the group inside it comes and goes."""

    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group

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
    new_group = dist.new_group

    def wrapped(ranks=None, **options):
        make = functools.partial(new_group, ranks, **options)
        group = make()
        if len(ranks) < SMALLEST:
            return group
        made.append((make, ReloadableGroup(group) if dist.get_rank() in ranks else None))
        return made[-1][1] or group

    dist.new_group = wrapped
    queries = "get_rank get_world_size get_backend get_global_rank get_process_group_ranks"
    calls = "all_reduce all_gather all_gather_object broadcast barrier _coalescing_manager"
    for name in f"{queries} {calls}".split():
        setattr(dist, name, _unwrapping(getattr(dist, name)))


@contextlib.contextmanager
def released():
    dist.barrier()
    for _, wrapper in made:
        if wrapper:
            dist.destroy_process_group(wrapper.group)
            wrapper.group = None
    yield
    for make, wrapper in made:
        group = make()
        if wrapper:
            wrapper.group = group
