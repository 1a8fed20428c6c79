// The page of one node: its usage, the jobs on each of its GPUs, and the tasks that hold it.

import { get, post } from "./api.js";
import { h } from "./dom.js";
import { amounts, elapsed, number } from "./format.js";
import { devices, drainText, labels, meters } from "./nodes.js";
import { paging, wholeTable } from "./table.js";
import { card, empty, heading, jobLink, leafLink, legend, maybe, pill } from "./widgets.js";

const PAGE = 50;

const COLUMNS = [
  { title: "Task", cell: (one) => jobLink(one.state === "placeholder" ? one.job : one.task), sort: (one) => one.task },
  { title: "State", cell: (one) => pill(one.state), sort: (one) => one.state },
  { title: "User", cell: (one) => one.user, sort: (one) => one.user },
  { title: "Queue", cell: (one) => leafLink(one.queue), sort: (one) => one.queue },
  { title: "Holds", cell: (one) => amounts(one.resources) },
  { title: "GPUs", cell: (one) => one.gpus.join(", "), sort: (one) => one.gpus[0] ?? Infinity },
  { title: "For", cell: (one) => elapsed(one.since), sort: (one) => -one.since },
];

export default async function node(route, { status, me }) {
  const { node, allocations } = await get(`nodes/${encodeURIComponent(route.id)}`);
  const mayDrain = me.role === "admin" && status.backend !== "kubernetes";
  const foreign = amounts(node.foreign);
  return [
    heading([node.name, node.drained && pill("drained")], mayDrain && drainControls(route, node),
      maybe(node.drain_at && h("p.reason", {}, drainText(node))),
      maybe(node.reserved_for && h("p.reason", {}, "Reserved for ", jobLink(node.reserved_for))),
      maybe(foreign && h("p.reason", {}, `Work that Raykorn did not place holds ${foreign}.`)),
      h("div.meters", {}, meters(node)),
      labels(node)),
    maybe(node.gpus.length > 0 && card("GPUs", null, devices(node))),
    card("Tasks", legend(Object.keys(node.queues).sort()),
      allocations.length ? wholeTable(paging(route, "", PAGE, "gpus"), COLUMNS, allocations) : empty("No task holds this node."),
      node.tasks > allocations.length && h("p.muted", {}, `These are the first of ${number(node.tasks)}.`)),
  ];
}

function drainControls(route, { name, drained, drain_at }) {
  const change = (action, body, done) => route.act(() => post(`nodes/${encodeURIComponent(name)}/${action}`, body).then(() => done));
  const drain = () => {
    const reason = prompt(`Drain ${name}? Its tasks go on, and no others start there. Give a reason, if you like:`);
    if (reason !== null) change("drain", { reason }, `Node ${name} is drained.`);
  };
  return [
    !drained && h("button.danger", { onclick: drain }, "Drain"),
    drain_at && h("button", { onclick: () => change("undrain", {}, `Node ${name} takes tasks again.`) }, "Undrain"),
  ];
}
