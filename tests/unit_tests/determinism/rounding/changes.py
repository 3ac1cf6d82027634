"""Changes to a built Megatron job: bugs of the kinds that trainers' trackers report, and harmless rewrites."""

import functools
import importlib

import torch
import torch.distributed as dist
from torch.nn import functional as F


class Job:
    def __init__(self, ddp, optimizer):
        self.ddp, self.optimizer, self.model = ddp, optimizer, ddp
        while hasattr(self.model, "module"):
            self.model = self.model.module
        self.layers = self.model.decoder.layers

    @property
    def layer(self):
        return self.layers[1]


def around(owner, name, function):
    setattr(owner, name, functools.partial(function, getattr(owner, name)))


def after(module, change):
    """Change the first of what the module returns."""

    def forward(real, *args, **kwargs):
        result = real(*args, **kwargs)
        return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)

    around(module, "forward", forward)


def scaled_gradient(x, factor):
    x = x.clone()
    x.register_hook(lambda gradient: gradient * factor)
    return x


def attention(core, *, scale=1.0, future=0, window=None):
    def forward(q, k, v, *_, **__):
        q, k, v = (each.permute(1, 2, 0, 3) for each in (q, k, v))
        mask = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril(future)
        mask = mask.triu(1 - window) if window else mask
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale / q.shape[-1] ** 0.5, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(2)

    core.forward = forward


def in_the_loss(change):
    """`change` takes the loss and its number of tokens."""
    schedules = importlib.import_module("megatron.core.pipeline_parallel.schedules")

    def calculate(real, *args, **kwargs):
        loss, tokens = real(*args, **kwargs)
        return change(loss, tokens), tokens

    around(schedules, "forward_step_calc_loss", calculate)


def without_the_last_token(x):
    keep = torch.ones_like(x)
    keep[-1, 0] = 0
    return x * keep


def group_of(job, parameter):
    """A parameter group of its own."""
    main = getattr(parameter, "main_param", parameter)
    inner = job.optimizer.chained_optimizers[0].optimizer
    (group,) = (each for each in inner.param_groups if any(p is main for p in each["params"]))
    group["params"] = [each for each in group["params"] if each is not main]
    inner.param_groups.append(group | {"params": [main]})
    return inner.param_groups[-1]


# Reductions


def output_not_reduced(job):
    linear = job.layer.self_attention.linear_proj
    linear.forward = lambda x: (F.linear(x, linear.weight), None)


def output_reduced_twice(job):
    from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as reduce

    after(job.layer.mlp.linear_fc2, lambda x: reduce(x.clone()))


def input_gradient_not_reduced(job):
    linear = job.layer.mlp.linear_fc1
    linear.forward = lambda x: (F.linear(x, linear.weight), None)


def norm_gradient_not_reduced(job):
    job.layer.pre_mlp_layernorm.weight.sequence_parallel = False


def tied_embedding_not_reduced(job):
    finalize = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    finalize._allreduce_word_embedding_grads = lambda *_, **__: None


def gradients_summed_and_not_averaged(job):
    for bucket in (bucket for buffer in job.ddp.buffers for bucket in buffer.buckets):
        bucket.gradient_scaling_factor = 1.0


def expert_gradients_not_averaged(job):
    for bucket in (bucket for buffer in job.ddp.expert_parallel_buffers for bucket in buffer.buckets):
        bucket.gradient_scaling_factor = 1.0


def router_gradient_reduced_twice(job):
    def step(real):
        dist.all_reduce(job.layer.mlp.router.weight.main_grad)
        return real()

    around(job.optimizer, "step", step)


# Scales


def attention_scale_off_by_5_percent(job):
    attention(job.layer.self_attention.core_attention, scale=1.05)


def attention_scaled_by_the_hidden_size(job):
    attention(job.layer.self_attention.core_attention, scale=0.5)


def loss_over_one_token_less(job):
    in_the_loss(lambda loss, tokens: loss * tokens / (tokens - 2))


def loss_not_divided_by_the_microbatches(job):
    in_the_loss(lambda loss, _: loss * 2)


def weight_gradient_off_by_2_percent(job):
    job.layer.self_attention.linear_proj.weight.register_hook(lambda gradient: gradient * 1.02)


def input_gradient_off_by_5_percent(job):
    around(job.layer.mlp, "forward", lambda real, x, **more: real(scaled_gradient(x, 1.05), **more))


def auxiliary_loss_doubled(job):
    router = job.layer.mlp.router
    around(router, "get_aux_loss_coeff", lambda real, kind: 2 * real(kind))


def expert_output_scaled_twice(job):
    around(job.layer.mlp.experts, "forward", lambda real, x, counts, probs: real(x, counts, probs * probs))


# Masks and positions


def mask_shows_the_next_token(job):
    attention(job.layer.self_attention.core_attention, future=1)


def window_one_token_short(job):
    attention(job.layer.self_attention.core_attention, window=31)


def last_token_masked_in_the_loss(job):
    after(job.model, lambda losses: without_the_last_token(losses.T).T.contiguous())


def keys_one_position_late(job):
    def forward(real, x, *, rotary_pos_emb, **more):
        return real(x, rotary_pos_emb=(rotary_pos_emb, rotary_pos_emb + rotary_pos_emb[1]), **more)

    around(job.layer.self_attention, "forward", forward)


def rotary_frequencies_in_bf16(job):
    rotary = job.model.rotary_pos_emb
    rotary.inv_freq = rotary.inv_freq.bfloat16().float()


def labels_shifted_twice(job):
    around(
        job.ddp, "forward", lambda real, *args, labels, **more: real(*args, labels=labels.roll(-1, 1), **more)
    )


def gate_and_linear_half_swapped(job):
    after(job.layer.mlp.linear_fc1, lambda x: x.roll(x.shape[-1] // 2, -1))


# Stale buffers


def weight_cached_at_the_first_step(job):
    linear, cache = job.layer.mlp.linear_fc2, []

    def forward(x):
        cache[:] = cache or [linear.weight.detach().clone()]
        return F.linear(x, cache[0] + (linear.weight - linear.weight.detach())), None

    linear.forward = forward


def gradient_buffer_not_zeroed(job):
    gradient = job.layer.self_attention.linear_qkv.weight.main_grad

    def zero(real):
        stale = gradient.clone()
        real()
        gradient.copy_(stale)

    around(job.ddp, "zero_grad_buffer", zero)


def weight_not_copied_back(job):
    weight = job.layer.mlp.linear_fc1.weight

    def step(real):
        stale, result = weight.detach().clone(), real()
        weight.data.copy_(stale)
        return result

    around(job.optimizer, "step", step)


def routing_of_the_microbatch_before(job):
    seen = []

    def routing(real, logits, **more):
        seen.append(logits.detach())
        return real(seen[max(0, len(seen) - 2)] + (logits - logits.detach()), **more)

    around(job.layer.mlp.router, "routing", routing)


def gradient_overwritten_by_each_microbatch(job):
    weight = job.layer.mlp.linear_fc2.weight
    weight.register_hook(lambda _: weight.main_grad.zero_().numel() and None)


# Lost tokens


def token_lost_in_a_projection(job):
    after(job.layer.self_attention.linear_proj, without_the_last_token)


def token_lost_in_the_combine(job):
    after(job.layer.mlp, without_the_last_token)


def token_lost_in_the_backward_pass(job):
    def forward(real, x):
        return real(scaled_gradient(x, without_the_last_token(torch.ones_like(x))))

    around(job.layer.pre_mlp_layernorm, "forward", forward)


# The optimizer


def weight_decay_on_a_norm(job):
    group_of(job, job.layer.input_layernorm.weight)["wd_mult"] = 1.0


def no_weight_decay_on_the_embedding(job):
    group_of(job, job.model.embedding.word_embeddings.weight).update(wd_mult=0.0, weight_decay=0.0)


# Harmless


def projections_summed_in_four_parts(job):
    def forward(linear, x):
        return sum(map(F.linear, x.chunk(4, -1), linear.weight.chunk(4, -1))), None

    for layer in job.layers:
        layer.self_attention.linear_proj.forward = functools.partial(
            forward, layer.self_attention.linear_proj
        )


def features_summed_in_reverse(job):
    def forward(linear, x):
        return F.linear(x.flip(-1), linear.weight.flip(-1)), None

    for layer in job.layers:
        layer.self_attention.linear_qkv.forward = functools.partial(forward, layer.self_attention.linear_qkv)


def norms_written_by_hand(job):
    def forward(norm, x):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + norm.eps)).to(
            x.dtype
        ) * norm.weight

    for layer in job.layers:
        layer.input_layernorm.forward = functools.partial(forward, layer.input_layernorm)


def fused_attention(job):
    for layer in job.layers:
        attention(layer.self_attention.core_attention)


def activation_in_float64(job):
    job.model.config.bias_activation_fusion = False
    for mlp in (each for each in job.model.modules() if hasattr(each, "linear_fc1")):
        mlp.config.activation_func = lambda x: F.silu(x.double()).to(x.dtype)


def scale_moved_to_the_next_module(job):
    for layer in job.layers:
        after(layer.self_attention.core_attention, lambda x: x * 3)
        around(layer.self_attention.linear_proj, "forward", lambda real, x: real(x / 3))


def norms_renamed_and_written_by_hand(job):
    norms_written_by_hand(job)
    for layer in job.layers:
        vars(layer)["input_layernorm"] = layer._modules["attention_norm"] = layer._modules.pop(
            "input_layernorm"
        )


def adam_in_float64(job):
    inner = job.optimizer.chained_optimizers[0].optimizer

    @torch.no_grad()
    def step():
        for group in inner.param_groups:
            (first, second), count = group["betas"], group.get("count", 0) + 1
            group["count"] = count
            for p in group["params"]:
                state, gradient = inner.state[p], p.grad.double()
                mean = first * state.get("exp_avg", 0) + (1 - first) * gradient
                square = second * state.get("exp_avg_sq", 0) + (1 - second) * gradient.square()
                state.update(exp_avg=mean.float(), exp_avg_sq=square.float())
                update = mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + group["eps"])
                p.copy_(p.double() - group["lr"] * (update + group["weight_decay"] * p.double()))

    inner.step = step
