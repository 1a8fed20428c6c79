// The Actors page: each actor's state, and the traces of the selected one's starts and stops.

import { get } from "./api.js";
import { h } from "./dom.js";
import { paging, wholeTable } from "./table.js";
import { jaegerLink, waterfall } from "./trace.js";
import { card, note, pill } from "./widgets.js";

export default async function actors(route, { status }) {
  const selected = route.query.actor ?? status.actors[0].name;
  const traces = Map.groupBy(await get(`actors/${encodeURIComponent(selected)}/trace`), (span) => span.trace_id);
  const link = ({ name }) => h("a.id", { href: route.with({ actor: name }), "aria-current": name === selected && "true" }, name);
  const columns = [
    { title: "Actor", cell: link, sort: (actor) => actor.name },
    { title: "State", cell: (actor) => [pill(actor.state), actor.step && ` at ${actor.step}`], sort: (actor) => actor.state },
    { title: "Pid", cell: (actor) => actor.pid },
    { title: "Epoch", cell: (actor) => actor.epoch, sort: (actor) => actor.epoch },
    { title: "Restarts", cell: (actor) => actor.restarts, sort: (actor) => actor.restarts },
    { title: "Last failure", cell: (actor) => note(actor.last_error) },
  ];
  const traceCard = ([id, spans]) => {
    const title = `${spans[0].name}, epoch ${spans[0].attributes["raykorn.epoch"]}`;
    return Object.assign(card(title, jaegerLink(status, id), waterfall(spans, status)), { id });
  };
  return [
    card("Actors", h("span.muted", {}, `${status.backend} backend · Ray at ${status.ray_address}`),
      wholeTable(paging(route, "", status.actors.length), columns, status.actors)),
    [...traces].reverse().map(traceCard),
  ];
}
