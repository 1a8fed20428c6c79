// The page of one job: why it waits, its tasks, and the selected task's log and trace.

import { get, request } from "./api.js";
import { h } from "./dom.js";
import { amounts, elapsed, number, withoutEscapes } from "./format.js";
import { needs } from "./jobs.js";
import { card, choices, empty, jaegerLink, jobLink, pager, pill, table, waterfall } from "./widgets.js";

const TASKS_PER_PAGE = 20, HOLDERS_SHOWN = 12, HISTORY_SHOWN = 30, LOG_TAIL_BYTES = 200_000;
// The text of these kinds of obstacle already names the node.
const KINDS_NAMING_THEIR_NODE = ["starting", "victims"];

export default async function job(route, status) {
  const { id } = await get("ids", { name: decodeURIComponent(route.id) });
  const path = `jobs/${id.split(".")[0]}`;
  const offset = Number(route.query.from) || 0;
  const { stream = "stdout", attempt } = route.query;
  const job = await get(path, { offset, limit: TASKS_PER_PAGE, history: false });
  // A rerun of the tasks that failed may have no task 0.
  const index = Number(route.query.task ?? id.split(".")[1] ?? job.tasks[0]?.id.split(".")[1]) || 0;
  const [why, jobWithTask, spans, log] = await Promise.all([
    get(`${path}/why`),
    get(`${path}.${index}`),
    get(`${path}.${index}/trace`),
    readLog(`${path}.${index}`, { stream, attempt }).catch((error) => error.message),
  ]);
  const [task] = jobWithTask.tasks;
  const attempts = task.runs.map(([n]) => [String(n), `attempt ${n}`]);
  const logChoices = h("div.controls", {},
    attempts.length > 1 && choices(route, "attempt", attempts.slice(-6), attempt ?? attempts.at(-1)[0]),
    choices(route, "stream", [["stdout", "stdout"], ["stderr", "stderr"]], stream));
  // patch() matches elements by position, so "Why it waits" has a wrapper that is always there.
  return [
    heading(route, job),
    h("div", {}, why.obstacles.length > 0 && card("Why it waits", why.estimate?.start ? `estimated start by ${new Date(why.estimate.start * 1000).toLocaleString()}` : null, h("ul.obstacles", {}, why.obstacles.map(obstacle)))),
    card("Tasks", pager(route, "from", offset, TASKS_PER_PAGE, job.count), tasks(route, job, task)),
    card(`Log of ${task.id}`, logChoices, h("pre.log", { tabindex: 0 }, log), !log && empty("Nothing has been written here.")),
    card(`History of ${task.id}`, null, history(jobWithTask.history)),
    card(`Trace of ${task.id}`, jaegerLink(status, task.trace_id), waterfall(spans)),
  ];
}

async function readLog(path, query) {
  const response = await request(`${path}/log`, { ...query, tail: LOG_TAIL_BYTES });
  const skipped = Number(response.headers.get("Log-Offset"));
  const note = skipped ? `[${number(skipped)} earlier bytes are not shown]\n` : "";
  const loss = response.headers.get("Log-Loss");
  return (loss ? `[${loss}]\n` : "") + note + withoutEscapes(await response.text());
}

function heading(route, job) {
  const cancel = () => {
    if (confirm(`Cancel ${job.id}?`)) route.redrawAfter(request(`jobs/${job.id}/cancel`, {}, "POST"));
  };
  const facts = {
    Queue: job.queue,
    User: job.user,
    Needs: `${job.gang ? "a gang of " : ""}${needs(job)}`,
    Priority: job.priority,
    Submitted: new Date(job.submitted * 1000).toLocaleString("en-GB"),
    Waited: elapsed(job.submitted, job.started ?? job.finished),
    Ran: elapsed(job.started, job.finished) || "not yet",
  };
  return h("section.card.heading", {},
    h("div.title", {}, h("h1", {}, job.id, h("span.muted", {}, job.name), pill(job.state)),
      !job.finished && h("button.danger", { onclick: cancel }, "Cancel job")),
    h("code", {}, job.command.join(" ")),
    job.finished && job.reason && h("p.reason", {}, job.reason),
    h("dl", {}, Object.entries(facts).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))));
}

function history(entries) {
  const row = (entry) => [new Date(entry.at * 1000).toLocaleString("en-GB"), entry.event, entry.attempt, h("span.reason", {}, entry.text)];
  return table(["Time", "Event", "Attempt", "Details"], entries.slice(-HISTORY_SHOWN).map(row));
}

function obstacle({ kind, text, holders, more_holders, nodes }) {
  const more = more_holders + Math.max(holders.length - HOLDERS_SHOWN, 0);
  const holder = ({ job, resources }) => h("span.chip", {}, job ? jobLink(job) : "foreign work", " ", amounts(resources));
  return h("li", { "data-kind": kind }, h("span.kind", {}, kind),
    h("div", {},
      h("p", {}, text, nodes.length > 0 && !KINDS_NAMING_THEIR_NODE.includes(kind) && h("span.muted", {}, ` (${nodes.slice(0, 8).join(", ")}${nodes.length > 8 ? ", …" : ""})`)),
      holders.slice(0, HOLDERS_SHOWN).map(holder),
      more > 0 && h("span.muted", {}, `and ${number(more)} more`)));
}

function tasks(route, job, selected) {
  const row = (task) => [
    h("a.id", { href: route.with({ task: task.id.split(".")[1], attempt: "" }), "aria-current": task.id === selected.id && "true" }, `${task.id} ${task.pod || task.group}`.trim()),
    pill(task.state),
    task.attempt,
    [...new Set(task.bundles)].join(", ") || task.node,
    task.gpus.join(", "),
    elapsed(task.started, task.finished),
    task.exit_code,
    h("span.reason", {}, task.reason),
  ];
  return table(["Task", "State", "Attempt", "Node", "GPUs", "Time", "Exit", "Reason"], job.tasks.map(row));
}
