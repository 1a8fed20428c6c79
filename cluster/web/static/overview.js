// The Overview page: the cluster's usage, the queue tree, and usage over time.

import { get, getPage } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { CPU, amount, colour, number, resourceName, resourceNames } from "./format.js";
import { jobCounts, queueTree, treeLegend } from "./queue-tree.js";
import { card, choices, stackedBar } from "./widgets.js";

const MAX_SAMPLES = { hour: 720, day: 1440 };
const MEANINGS = { running: "with a task that runs", pending: "with none that runs yet" };
const history = { hour: [], day: [] };

export default async function overview(route) {
  const span = route.query.span === "day" ? "day" : "hour";
  const [{ items: queues, total }, counts, samples] = await Promise.all([getPage("queues"), get("counts/queue"), updateHistory(span)]);
  const root = queues[0], names = resourceNames(root.max), jobsIn = jobCounts(counts);
  const resource = names.includes(route.query.resource) ? route.query.resource : (names[0] ?? CPU);
  const leaves = Object.fromEntries(queues.filter((queue) => queue.leaf).map((queue) => [queue.name, queue.used]));
  Object.keys(leaves).forEach(colour); // assign the colours in the order of the tree

  const gauge = (name) =>
    h("div.tile", {}, h("h3", {}, resourceName(name)),
      h("p", {}, amount(name, root.used[name]), h("small", {}, ` of ${amount(name, root.max[name])}`)),
      stackedBar(name, leaves, root.max[name]));
  // The tiles and the tree take their counts from one reply, so they always agree.
  const jobCount = ([state, meaning]) =>
    h("a.tile", { href: `#/jobs?state=${state}` }, h("h3", {}, `${state} jobs`), h("p", {}, number(jobsIn("root")[state])), h("small", {}, meaning));
  const controls = h("div.controls", {},
    choices(route, "resource", names.map((name) => [name, resourceName(name)]), resource),
    choices(route, "span", [["hour", "Hour"], ["day", "Day"]], span));
  return [
    h("div.tiles", {}, names.slice(0, 3).map(gauge), Object.entries(MEANINGS).map(jobCount)),
    card("Queues", treeLegend(), queueTree(route, queues, [], jobsIn),
      total > queues.length && h("p.muted", {}, `These are the first of ${number(total)}. A queue's page lists its children.`)),
    card("Use over time", controls, chart(samples, resource)),
  ];
}

// Fetches only the samples that are new, and returns all that are kept.
async function updateHistory(span) {
  const fresh = await get("history", { span, since: history[span].at(-1)?.time });
  const last = history[span].at(-1)?.time ?? 0;
  return (history[span] = [...history[span], ...fresh.filter((sample) => sample.time > last)].slice(-MAX_SAMPLES[span]));
}
