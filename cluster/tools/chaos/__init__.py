"""`raykorn chaos`: a real cluster, a real workload, SIGKILL, and a verdict."""
