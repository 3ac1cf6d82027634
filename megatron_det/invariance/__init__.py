"""The same bits on any data- and pipeline-parallel layout. docs/layout-invariance.md explains how."""
