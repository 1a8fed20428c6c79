// Queues as a tree, with each one's usage against its guarantee and its maximum.

import { h } from "./dom.js";
import { amount, colour, number, resourceName, resourceNames } from "./format.js";
import { linkTo } from "./route.js";
import { paging, sorted, table } from "./table.js";
import { percent, pill, swatch } from "./widgets.js";

const PAGE = 100, RESOURCES_SHOWN = 4;

const parentOf = (path) => path.replace(/\.?[^.]*$/, "");

// The counts of /counts/queue, added up for each queue and all above it.
export function jobCounts(byLeaf) {
  const totals = new Map();
  for (const [leaf, counts] of Object.entries(byLeaf)) {
    for (let path = leaf; path; path = parentOf(path)) {
      const { running = 0, pending = 0 } = totals.get(path) ?? {};
      totals.set(path, { running: running + (counts.running ?? 0), pending: pending + (counts.pending ?? 0) });
    }
  }
  return (path) => totals.get(path) ?? { running: 0, pending: 0 };
}

export const treeLegend = () =>
  h("div.legend", {},
    h("span", {}, h("i.swatch.guarantee"), "guarantee"),
    h("span", {}, h("i.swatch.allowed"), "maximum"),
    h("span", {}, h("i.swatch.pending"), "waiting"));

// `queues` has the first one's descendants after it. `above` has its ancestors, from the root down.
export function queueTree(route, queues, above, jobsIn) {
  const byName = new Map([...above, ...queues].map((queue) => [queue.name, queue]));
  const capacity = byName.get("root").max, depthOf = (queue) => queue.name.split(".").length - above.length - 1;
  const maximum = (queue, name) => (queue ? Math.min(queue.max[name] ?? Infinity, maximum(byName.get(parentOf(queue.name)), name)) : Infinity);
  const label = (queue) =>
    h("a.queue", { href: linkTo("queues", queue.name), style: `padding-left: ${depthOf(queue) * 18}px` },
      queue.leaf && swatch(queue.name), queue.name.split(".").at(-1), queue.draining && pill("draining"));
  const resource = (name) => ({
    title: resourceName(name),
    cell: (queue) => gauge(queue, name, maximum(queue, name), capacity[name]),
    sort: (queue) => queue.used[name] ?? 0,
  });
  const jobs = (title, state) => ({
    title,
    cell: ({ name }) => h("a", { href: `#/jobs?${new URLSearchParams({ state, queue: name })}` }, number(jobsIn(name)[state])),
    sort: ({ name }) => jobsIn(name)[state],
  });
  const columns = [
    { title: "Queue", cell: label, sort: (queue) => queue.name },
    ...resourceNames(capacity).slice(0, RESOURCES_SHOWN).map(resource),
    jobs("Running jobs", "running"),
    jobs("Pending jobs", "pending"),
  ];
  // Siblings are sorted among themselves, so that it stays a tree.
  const view = paging(route, "", PAGE), children = Map.groupBy(queues, (queue) => parentOf(queue.name));
  const walk = (queue) => [queue, ...sorted(view, columns, children.get(queue.name) ?? []).flatMap(walk)];
  return h("div.tree", {}, table(view, columns, walk(queues[0]).slice(view.offset, view.offset + PAGE), queues.length));
}

// Every queue's bar has the same scale: its full width is the cluster's capacity.
function gauge(queue, name, maximum, capacity) {
  const used = queue.used[name] ?? 0, pending = queue.pending[name] ?? 0, guarantee = queue.guaranteed[name];
  const fill = queue.leaf ? colour(queue.name) : "var(--muted)";
  const limits = [guarantee && `guaranteed ${amount(name, guarantee)}`, name in queue.max && `max ${amount(name, queue.max[name])}`];
  return h("div.meter", {},
    h("div.figures", {},
      h("b", {}, amount(name, used), pending > 0 && h("span.muted", {}, ` +${amount(name, pending)}`)),
      h("span.muted", {}, limits.filter(Boolean).join(" · "))),
    h("div.gauge", {},
      h("i.allowed", { style: `width: ${percent(maximum, capacity)}` }),
      h("i.pending", { style: `width: ${percent(Math.min(used + pending, maximum), capacity)}; color: ${fill}` }),
      h("i", { style: `width: ${percent(used, capacity)}; background: ${fill}` }),
      guarantee > 0 && h("i.guarantee", { style: `left: ${percent(guarantee, capacity)}` })));
}
