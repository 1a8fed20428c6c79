"""The shim for Ray, which owns jobs and their tasks. Start reading at `machine`."""
