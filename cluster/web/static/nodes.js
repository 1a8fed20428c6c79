// The Nodes page: a tile for each node, with its usage by queue.

import { request } from "./api.js";
import { h } from "./dom.js";
import { amount, number, resourceName, resourceNames } from "./format.js";
import { card, empty, jobLink, legend, pager, percent, pill, stackedBar } from "./widgets.js";

const PAGE = 120;

export default async function nodes(route) {
  const offset = Number(route.query.from) || 0;
  const response = await request("nodes", { offset, limit: PAGE });
  const found = await response.json(), total = Number(response.headers.get("Total-Count"));
  const queues = [...new Set(found.flatMap((node) => Object.keys(node.queues)))].sort();
  return card(`${number(total)} node${total === 1 ? "" : "s"}`, legend(queues),
    found.length ? h("div.nodes", {}, found.map(tile)) : empty("The cluster has no nodes."),
    pager(route, "from", offset, PAGE, total));
}

function tile(node) {
  const line = (name) =>
    h("div.meter", {},
      h("div.figures", {}, h("span.muted", {}, resourceName(name)),
        h("span", {}, `${amount(name, (node.used[name] ?? 0) + (node.foreign[name] ?? 0))} of ${amount(name, node.capacity[name])}`)),
      stackedBar(name, node.queues, node.capacity[name], node.foreign[name]));
  const device = (share, index) =>
    h("span.device", { title: `GPU ${index}: ${percent(share, 1)} taken`, style: `--share: ${percent(share, 1)}` }, index);
  return h("article.node", {},
    h("div.figures", {}, h("h3", {}, node.name), node.drained ? pill("drained") : h("span.muted", {}, `${node.tasks} task${node.tasks === 1 ? "" : "s"}`)),
    resourceNames(node.capacity).map(line),
    node.gpus.length > 0 && h("div.devices", {}, node.gpus.slice(0, 64).map(device)),
    node.drain_at && h("p.muted", {}, `${node.drained ? "Drained since" : "Drains from"} ${new Date(node.drain_at * 1000).toLocaleString("en-GB")}`, node.drain_reason && `: ${node.drain_reason}`),
    node.reserved_for && h("p.muted", {}, "Reserved for ", jobLink(node.reserved_for)),
    h("div", {}, Object.entries(node.labels).slice(0, 6).map(([name, value]) => h("span.chip", {}, `${name}=${value}`))));
}
