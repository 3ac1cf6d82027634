"""The one compiled module, which pyproject.toml has no stable way to declare."""

from setuptools import Extension, setup

host_loops = Extension(
    "megatron_det.numerics._host_loops",
    ["megatron_det/numerics/_host_loops.c"],
    extra_compile_args=["-O3", "-fno-fast-math"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # It only makes the host faster, so an install without a C compiler goes on.
)
setup(ext_modules=[host_loops], options={"bdist_wheel": {"py_limited_api": "cp311"}})
