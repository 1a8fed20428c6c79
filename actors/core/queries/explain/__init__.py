"""Says what keeps an application waiting, by asking the very checks that keep it waiting.

`quotas`, `room`, `bookings`, `order` and `preemption` each name a family of obstacles;
`explainer` joins them.
"""
