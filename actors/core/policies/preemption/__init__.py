"""Preemption: `laws` say who may be a victim, `plan` and `gang` pick them, `claims` holds room."""
