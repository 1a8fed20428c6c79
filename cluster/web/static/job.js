// The page of one job: its tasks' counts, why it waits, its history and its tasks, and then the
// selected task's log and trace. Of another user's job, it shows only the public summary.

import { get } from "./api.js";
import { h } from "./dom.js";
import { STATES, amounts, dateTime, duration, elapsed, needs, number, shellQuote } from "./format.js";
import { jobControls, taskControls } from "./job-controls.js";
import { logCard } from "./log.js";
import { paging, wholeTable } from "./table.js";
import { indexOf, loadTasks, selectingTask, tasksCard } from "./tasks.js";
import { jaegerLink, waterfall } from "./trace.js";
import { card, choices, commas, empty, facts, heading, jobLink, maybe, nodeLink, note, percent, pill, queueLink } from "./widgets.js";

const HOLDERS_SHOWN = 12, NODES_SHOWN = 8, HISTORY_PAGE = 6;
const FEW_TASKS = 10; // a larger job's history opens without its tasks' starts and successes
// The text of these kinds of obstacle already names the node.
const KINDS_NAMING_THEIR_NODE = ["starting", "victims"];

export default async function job(route, { status }) {
  const summary = await get("summary", { name: route.id }), { job } = summary;
  if (!summary.may_open) {
    const rest = `Only ${job.user}, and the admins of its queue, can see its command, its tasks and their logs.`;
    return [top(route, summary, status), h("section.card", {}, empty(rest))];
  }
  const [why, tasks] = await Promise.all([get(`jobs/${job.id}/why`), loadTasks(route, summary)]);
  const task = tasks.selected;
  const [history, log, trace] = await Promise.all([
    historyCard(route, job, task),
    task && logCard(route, task, taskControls(route, summary, task, status)),
    traceCard(route, job, task, status),
  ]);
  const start = why.estimate?.start && dateTime(why.estimate.start);
  const estimate = start && (why.estimate.guess ? `may start about ${start}, a guess from earlier jobs' run times` : `estimated start by ${start}`);
  return [
    top(route, summary, status),
    maybe(why.obstacles.length > 0 && card("Why it waits", estimate, h("ul.obstacles", {}, why.obstacles.map(obstacle)))),
    history,
    tasksCard(route, job, tasks),
    maybe(log || (tasks.missing && card("Log", null, empty(`There is no task ${tasks.missing}.`)))),
    trace,
  ];
}

function top(route, summary, status) {
  const { job, may_open } = summary;
  const count = (state) =>
    h("a", { href: may_open && job.counts[state] > 0 && route.with({ state, from: "", ...selectingTask("") }), "data-state": state, "data-show": "tasks" },
      h("b", {}, number(job.counts[state])), ` ${state}`);
  const segment = (state) => job.counts[state] > 0 && h("i", { "data-state": state, style: `width: ${percent(job.counts[state], job.count)}` });
  return heading([job.id, h("span.muted", {}, job.name), pill(job.state), job.held_by && pill("held")], jobControls(route, summary, status),
    h("nav.counts", { "aria-label": "Tasks by state" }, STATES.map(count)),
    h("div.bar.progress", {}, ["succeeded", "failed", "cancelled", "running"].map(segment)),
    maybe(job.reason && (job.finished || job.counts.failed > 0 || !may_open) && h("p.reason", {}, job.reason)),
    maybe(may_open && h("code", {}, job.command.map(shellQuote).join(" "))),
    facts({
      Queue: queueLink(job.queue),
      User: job.user,
      Needs: `${job.gang ? "a gang of " : ""}${needs(job)}`,
      Priority: job.priority,
      "Time limit": job.time_limit && duration(job.time_limit),
      "Held by": job.held_by,
      "Rerun of": job.rerun_of && jobLink(job.rerun_of),
      Submitted: dateTime(job.submitted),
      Waited: elapsed(job.submitted, job.started ?? job.finished),
      Ran: elapsed(job.started, job.finished) || (job.finished ? "never" : "not yet"),
    }));
}

function obstacle({ kind, text, holders, more_holders, nodes }) {
  const more = more_holders + Math.max(holders.length - HOLDERS_SHOWN, 0);
  const holder = ({ job, resources }) => h("span.chip", {}, job ? jobLink(job) : "foreign work", " ", amounts(resources));
  const where = [" (", commas(nodes.slice(0, NODES_SHOWN).map(nodeLink)), nodes.length > NODES_SHOWN && ", …", ")"];
  return h("li", { "data-kind": kind }, h("span.kind", {}, kind),
    h("div", {},
      h("p", {}, text, nodes.length > 0 && !KINDS_NAMING_THEIR_NODE.includes(kind) && h("span.muted", {}, where)),
      holders.slice(0, HOLDERS_SHOWN).map(holder),
      more > 0 && h("span.muted", {}, `and ${number(more)} more`)));
}

async function historyCard(route, job, task) {
  const { events = job.count > FEW_TASKS ? "notable" : "all" } = route.query;
  const { history } = await get(`jobs/${events === "task" && task ? task.id : job.id}`, { limit: 0 });
  const isRoutine = (entry) => entry.task && ["started", "succeeded"].includes(entry.event);
  const entries = history.filter((entry) => events !== "notable" || !isRoutine(entry)).map((entry, order) => ({ ...entry, order }));
  const taskLink = ({ task }) => task && h("a.id", { href: route.with(selectingTask(indexOf(task))), "data-show": "log" }, task);
  const options = [["notable", "Notable"], ["all", "All"], task && ["task", task.id]].filter(Boolean);
  return card("History", job.count > 1 && choices(route, "events", options, events, { "history.from": "" }),
    wholeTable(paging(route, "history.", HISTORY_PAGE, "-time"), [
      { title: "Time", cell: (entry) => dateTime(entry.at), sort: (entry) => entry.order },
      { title: "Event", cell: (entry) => entry.event, sort: (entry) => entry.event },
      { title: "Task", cell: taskLink, sort: (entry) => entry.task ?? "" },
      { title: "Attempt", cell: (entry) => entry.attempt, sort: (entry) => entry.attempt ?? 0 },
      { title: "Details", cell: (entry) => note(entry.text) },
    ], entries));
}

async function traceCard(route, job, task, status) {
  const own = route.query.trace === "job" || !task, subject = own ? job : task;
  const spans = await get(`jobs/${subject.id}/trace`, { own });
  const controls = h("div.controls", {},
    task && choices(route, "trace", [["", "Task"], ["job", "Job"]], own ? "job" : ""), jaegerLink(status, subject.trace_id));
  return card(`Trace of ${subject.id}`, controls, waterfall(spans, status));
}
