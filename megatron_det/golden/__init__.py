"""Golden values and the files of functional cases, in Megatron-LM's formats. See docs/ci.md."""
