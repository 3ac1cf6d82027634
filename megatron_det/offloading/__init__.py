"""`--offload-to-host`: the device holds only what the running shard's module needs."""
