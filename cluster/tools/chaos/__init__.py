"""`raykorn chaos`: kills parts of a real cluster under a workload, and checks what happened."""
