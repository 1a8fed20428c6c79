"""The `raykorn` command. Client commands import neither Ray nor anything else that is slow."""
