"""The same bits on any data- and pipeline-parallel layout. docs/design.md explains how."""
