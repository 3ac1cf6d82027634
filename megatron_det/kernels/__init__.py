"""The kernel manifest, the scan of sources against it, and the audit of a step."""
