"""Preemption: `laws` say who may be a victim, `plan` picks them, `claims` holds the room."""
