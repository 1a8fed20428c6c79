"""`raykorn simulate`: a recorded workload on the real core, with a virtual clock."""
