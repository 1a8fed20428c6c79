// The Overview page: the cluster's usage, the queue tree, and usage over time.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { CPU, amount, colour, number, resourceName, resourceNames } from "./format.js";
import { card, choices, percent, pill, stackedBar, swatch, table } from "./widgets.js";

const MAX_SAMPLES = { hour: 720, day: 1440 };
const history = { hour: [], day: [] };

export default async function overview(route) {
  const span = route.query.span === "day" ? "day" : "hour";
  const [queues, counts, samples] = await Promise.all([get("queues"), get("counts"), updateHistory(span)]);
  const root = queues[0], names = resourceNames(root.max);
  const resource = names.includes(route.query.resource) ? route.query.resource : (names[0] ?? CPU);
  const leaves = Object.fromEntries(queues.filter((queue) => queue.leaf).map((queue) => [queue.name, queue.used]));
  Object.keys(leaves).forEach(colour); // assign the colours in the order of the tree

  const gauge = (name) =>
    h("div.tile", {}, h("h3", {}, resourceName(name)),
      h("p", {}, amount(name, root.used[name]), h("small", {}, ` of ${amount(name, root.max[name])}`)),
      stackedBar(name, leaves, root.max[name]));
  const jobCount = (state) =>
    h("a.tile", { href: `#/jobs?state=${state}` }, h("h3", {}, `${state} jobs`), h("p", {}, number(counts[state] ?? 0)));
  const controls = h("div.controls", {},
    choices(route, "resource", names.map((name) => [name, resourceName(name)]), resource),
    choices(route, "span", [["hour", "Hour"], ["day", "Day"]], span));
  const barLegend = h("div.legend", {},
    h("span", {}, h("i.swatch.guarantee"), "guarantee"),
    h("span", {}, h("i.swatch.allowed"), "maximum"),
    h("span", {}, h("i.swatch.pending"), "waiting"));
  return [
    h("div.tiles", {}, names.slice(0, 3).map(gauge), ["running", "pending"].map(jobCount)),
    card("Queues", barLegend, tree(queues, names.slice(0, 4))),
    card("Use over time", controls, chart(samples, resource)),
  ];
}

// Fetches only the samples that are new, and returns all that are kept.
async function updateHistory(span) {
  const fresh = await get("history", { span, since: history[span].at(-1)?.time });
  const last = history[span].at(-1)?.time ?? 0;
  return (history[span] = [...history[span], ...fresh.filter((sample) => sample.time > last)].slice(-MAX_SAMPLES[span]));
}

function tree(queues, names) {
  const effectiveMax = {}; // by queue: the lowest maximum of it and its ancestors
  const row = (queue) => {
    const path = queue.name.split(".");
    const parentMax = effectiveMax[path.slice(0, -1).join(".")] ?? {};
    const maximum = (name) => Math.min(queue.max[name] ?? Infinity, parentMax[name] ?? Infinity);
    effectiveMax[queue.name] = Object.fromEntries(names.map((name) => [name, maximum(name)]));
    const label = h("a.queue", { href: `#/jobs?queue=${encodeURIComponent(queue.name)}`, style: `padding-left: ${(path.length - 1) * 18}px` },
      queue.leaf && swatch(queue.name), path.at(-1), queue.draining && pill("draining"));
    const running = `${number(queue.running_jobs)}${queue.max_jobs ? ` of ${queue.max_jobs}` : ""}`;
    return [label, ...names.map((name) => meter(queue, name, maximum(name), queues[0].max[name])), running, number(queue.waiting_jobs)];
  };
  return h("div.tree", {}, table(["Queue", ...names.map(resourceName), "Running", "Waiting"], queues.map(row)));
}

// Every queue's bar has the same scale: its full width is the cluster's capacity.
function meter(queue, name, maximum, capacity) {
  const used = queue.used[name] ?? 0, pending = queue.pending[name] ?? 0, guarantee = queue.guaranteed[name];
  const fill = queue.leaf ? colour(queue.name) : "var(--muted)";
  const limits = [guarantee && `guaranteed ${amount(name, guarantee)}`, name in queue.max && `max ${amount(name, queue.max[name])}`];
  return h("div.meter", {},
    h("div.figures", {}, h("b", {}, amount(name, used), pending > 0 && h("span.muted", {}, ` +${amount(name, pending)}`)), h("span.muted", {}, limits.filter(Boolean).join(" · "))),
    h("div.gauge", {},
      h("i.allowed", { style: `width: ${percent(maximum, capacity)}` }),
      h("i.pending", { style: `width: ${percent(Math.min(used + pending, maximum), capacity)}; color: ${fill}` }),
      h("i", { style: `width: ${percent(used, capacity)}; background: ${fill}` }),
      guarantee > 0 && h("i.guarantee", { style: `left: ${percent(guarantee, capacity)}` })));
}
