// The Nodes page: a tile for each node, with its usage by queue and the jobs on its GPUs.

import { getPage } from "./api.js";
import { h } from "./dom.js";
import { amount, dateTime, plural, resourceName, resourceNames } from "./format.js";
import { pager, paging } from "./table.js";
import { card, commas, empty, jobLink, legend, nodeLink, percent, pill, stackedBar } from "./widgets.js";

const PAGE = 120, LABELS_SHOWN = 6, GPUS_SHOWN = 16, SHARERS_SHOWN = 3;

export default async function nodes(route) {
  const view = paging(route, "", PAGE);
  const { items, total } = await getPage("nodes", { offset: view.offset, limit: PAGE });
  const queues = [...new Set(items.flatMap((node) => Object.keys(node.queues)))].sort();
  return card(plural(total, "node"), legend(queues),
    total ? h("div.nodes", {}, items.map(tile)) : empty("The cluster has no nodes."),
    pager(view, total));
}

function tile(node) {
  return h("article.node", {},
    h("div.figures", {}, h("h3", {}, nodeLink(node.name)), node.drained ? pill("drained") : h("span.muted", {}, plural(node.tasks, "task"))),
    meters(node),
    node.gpus.length > 0 && devices(node, GPUS_SHOWN, SHARERS_SHOWN),
    node.drain_at && h("p.muted", {}, drainText(node)),
    node.reserved_for && h("p.muted", {}, "Reserved for ", jobLink(node.reserved_for)),
    labels(node, LABELS_SHOWN));
}

export function meters(node) {
  const line = (name) =>
    h("div.meter", {},
      h("div.figures", {}, h("span.muted", {}, resourceName(name)),
        h("span", {}, `${amount(name, (node.used[name] ?? 0) + (node.foreign[name] ?? 0))} of ${amount(name, node.capacity[name])}`)),
      stackedBar(name, node.queues, node.capacity[name], node.foreign[name]));
  return resourceNames(node.capacity).map(line);
}

// Each GPU, filled as far as it is taken, with the jobs that hold it.
export function devices(node, most = Infinity, mostJobs = Infinity) {
  const device = (share, index) => {
    const jobs = node.gpu_jobs[index], others = jobs.length > mostJobs && ` and ${jobs.length - mostJobs} more`;
    return h("li", {},
      h("span.device", { title: `GPU ${index}: ${percent(share, 1)} taken`, style: `--share: ${percent(share, 1)}` }, index),
      jobs.length ? h("span", {}, commas(jobs.slice(0, mostJobs).map(jobLink)), others) : h("span.muted", {}, share ? "taken" : "free"));
  };
  return h("ul.devices", { "aria-label": "GPUs" }, node.gpus.slice(0, most).map(device));
}

export const labels = (node, most = Infinity) =>
  h("div", {}, Object.entries(node.labels).slice(0, most).map(([name, value]) => h("span.chip", {}, `${name}=${value}`)));

export function drainText({ drained, drain_at, drained_by, drain_reason }) {
  const by = drained_by && `, by ${drained_by}`, reason = drain_reason && `: ${drain_reason}`;
  return `${drained ? "Drained since" : "Drains from"} ${dateTime(drain_at)}${by}${reason}`;
}
