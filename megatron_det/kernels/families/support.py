from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import MOVES_DATA, NO_CASE, NO_KERNEL

FAMILY = Family("support", "Allocators, copies between ranks, and probes for optional packages.")

for path, names in (
    ("activation_policy/recompute/checkpointing", "_get_share_storage"),
    ("allocator/vmm_symm_allocator", "_build_vmm_allocator"),
    ("distributed/fsdp/src/megatron_fsdp/param_and_grad_buffer", "apex"),
    ("inference/unified_memory", "compile_allocator"),
    ("nccl_allocator", "_build_nccl_allocator"),
    ("resharding/nvshmem_copy_service/core/gpu_resource_manager", "nvshmem"),
    ("resharding/nvshmem_copy_service/core/kernel_launcher", "cupy"),
    ("resharding/nvshmem_copy_service/core/pipeline_executor", "nvshmem"),
    ("resharding/nvshmem_copy_service/memory/double_buffer_manager", "nvshmem"),
    ("resharding/nvshmem_copy_service/planning/gpu_execution_planner", "cupy"),
    ("resharding/nvshmem_copy_service/service", "nvshmem"),
):
    FAMILY.file(f"{path}.py").exempt(names, MOVES_DATA)

FAMILY.file("tuning/cutile.py").exempt("cudnn", NO_KERNEL)
FAMILY.file("utils.py").exempt(
    "causal_conv1d cudnn emerging_optimizers flash_attn flash_mla flashinfer mamba_ssm", NO_KERNEL
)
FAMILY.file("models/gpt/experimental_attention_variant_module_specs.py").exempt("nvidia_kitchen", NO_CASE)
