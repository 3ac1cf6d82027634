"""A folder for `PYTHONPATH`, from which each Python process of a guarded launch imports `sitecustomize`."""
