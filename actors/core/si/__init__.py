"""Other resource managers, which speak si.v1. Each keeps its state, and resends it to recover."""
