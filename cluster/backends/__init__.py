"""Places where work runs. Each implements `raykorn.protocol.backend`."""
