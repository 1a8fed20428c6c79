// The table of a job's tasks, which is filtered by state, and which selects one task.

import { get, getPage } from "./api.js";
import { h } from "./dom.js";
import { STATES, elapsed, number } from "./format.js";
import { count, oneOf } from "./route.js";
import { paging, queryOf, table } from "./table.js";
import { card, choices, commas, empty, nodeLink, note, pill } from "./widgets.js";

const PAGE = 20;
const ORDERS = ["id", "state", "attempt", "node", "time", "exit_code"];
const MAX_SORTED = 10_000; // the API sorts more than this only by id

export const indexOf = (id) => id.split(".")[1];
// The changes to the query that select a task. What was chosen for the last one's log is dropped.
export const selectingTask = (task) => ({ task, attempt: "", stream: "", at: "", find: "" });

// The selected task is the one that the URL names, or else the first on the page.
export async function loadTasks(route, { job, task: named }) {
  const { task } = route.query, state = oneOf(["", ...STATES], route.query.state), view = paging(route, "", PAGE, "id");
  const isSortable = (state ? job.counts[state] : job.count) <= MAX_SORTED;
  view.sort = isSortable ? oneOf(ORDERS, view.sort) : "id";
  const { items, total } = await getPage(`jobs/${job.id}/tasks`, { state, ...queryOf(view) });
  const id = task ? `${job.id}.${count(task)}` : (named ?? items[0]?.id);
  const selected = items.find((one) => one.id === id) ?? (id && (await taskOrNone(id)));
  return { state, view, isSortable, items, total, selected, missing: !selected && id };
}

async function taskOrNone(id) {
  try {
    return (await get(`jobs/${id}`, { history: "0" })).tasks[0];
  } catch (error) {
    if (error.status !== 404) throw error;
    return null;
  }
}

export function tasksCard(route, job, { state, view, isSortable, items, total, selected }) {
  const link = (task) =>
    h("a.id", { href: route.with(selectingTask(indexOf(task.id))), "aria-current": task.id === selected?.id && "true", "data-show": "log", "data-focus": task.id },
      `${task.id} ${task.pod || task.group}`.trim());
  const nodes = (task) => commas([...new Set(task.bundles.length ? task.bundles : [task.node])].filter(Boolean).map(nodeLink));
  const columns = [
    { title: "Task", cell: link, sort: "id" },
    { title: "State", cell: (task) => pill(task.state), sort: isSortable && "state" },
    { title: "Attempt", cell: (task) => task.attempt, sort: isSortable && "attempt" },
    { title: "Node", cell: nodes, sort: isSortable && "node" },
    { title: "GPUs", cell: (task) => task.gpus.join(", ") },
    { title: "Time", cell: (task) => elapsed(task.started, task.finished), sort: isSortable && "time" },
    { title: "Exit", cell: (task) => task.exit_code, sort: isSortable && "exit_code" },
    { title: "Reason", cell: (task) => note(task.reason) },
  ];
  const tab = (value, label, size) => [value, [label, h("small", {}, number(size))]];
  const tabs = [tab("", "all", job.count), ...STATES.map((name) => tab(name, name, job.counts[name]))];
  return card("Tasks", job.count > 1 && choices(route, "state", tabs, state, { from: "", ...selectingTask("") }),
    total ? table(view, columns, items, total) : empty(`No task is ${state || "known"}.`));
}
