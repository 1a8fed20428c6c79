// The Actors page: each actor's state, and the traces of the selected one's starts and stops.

import { get } from "./api.js";
import { h } from "./dom.js";
import { card, jaegerLink, pill, table, waterfall } from "./widgets.js";

export default async function actors(route, status) {
  const selected = route.query.actor ?? status.actors[0].name;
  const traces = Map.groupBy(await get(`actors/${encodeURIComponent(selected)}/trace`), (span) => span.trace_id);
  const row = (actor) => [
    h("a.id", { href: route.with({ actor: actor.name }), "aria-current": actor.name === selected && "true" }, actor.name),
    [pill(actor.state), actor.step && ` at ${actor.step}`],
    actor.pid,
    actor.epoch,
    actor.restarts,
    h("span.reason", {}, actor.last_error),
  ];
  const traceCard = ([id, spans]) =>
    card(`${spans[0].name}, epoch ${spans[0].attributes["raykorn.epoch"]}`, jaegerLink(status, id), waterfall(spans));
  return [
    card("Actors", h("span.muted", {}, `${status.backend} backend · Ray at ${status.ray_address}`),
      table(["Actor", "State", "Pid", "Epoch", "Restarts", "Last failure"], status.actors.map(row))),
    [...traces].reverse().map(traceCard),
  ];
}
