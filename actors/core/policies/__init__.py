"""The rules that decide who goes first, where, and at whose cost."""
