"""`raykorn.priority.max`, `raykorn.timelimit.max` and `raykorn.ray`: what a job may ask for."""

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.policies.interface import Policy
from raykorn.protocol.messages import AddApp
from raykorn.protocol.units import show_duration


class QueueLimits(Policy):
    def refuses(self, app: AddApp, leaf: Queue) -> str:
        if (asked := app.requested) is None:
            return ""
        if asked.is_ray_program and not leaf.properties.allows_ray_programs:
            return (
                f"{leaf.title} takes no Ray programs, as one holds Ray's token, and with that can"
                " run anything on any node"
            )
        highest, longest = leaf.properties.max_priority, leaf.properties.max_time_limit
        if highest is not None and asked.priority is not None and asked.priority > highest:
            by = asked.by
            if not (by.is_admin or leaf.is_administered_by(by.user, by.groups or [by.user])):
                return (
                    f"priority {asked.priority} is above {highest}, the highest that {leaf.title}"
                    " allows anyone but its admins"
                )
        if longest and asked.time_limit and asked.time_limit > longest:
            return (
                f"a time limit of {show_duration(asked.time_limit)} is above"
                f" {show_duration(longest)}, the longest that {leaf.title} allows"
            )
        return ""
