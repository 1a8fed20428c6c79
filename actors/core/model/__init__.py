"""The resources that are held: nodes, queues, applications and the ledger."""
