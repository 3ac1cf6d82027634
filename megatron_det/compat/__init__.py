"""The only place that patches torch or Megatron, or looks at their versions."""
