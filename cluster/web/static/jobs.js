// The Jobs page: the list of jobs, with filters.

import { get, getPage } from "./api.js";
import { h } from "./dom.js";
import { STATES, elapsed, needs, number, sum } from "./format.js";
import { oneOf } from "./route.js";
import { paging, queryOf, table } from "./table.js";
import { card, choices, empty, field, jobLink, leafLink, note, pill } from "./widgets.js";

const PAGE = 50;
const SEARCHED_LENGTH = 1000; // of a command, as in the journal

const COLUMNS = [
  { title: "Job", cell: (job) => jobLink(job.id), sort: "id" },
  { title: "Name", cell: name, sort: "name" },
  { title: "State", cell: (job) => [pill(job.state), hasHiddenFailure(job) && [" ", failures(job)]], sort: "state" },
  { title: "Queue", cell: (job) => leafLink(job.queue), sort: "queue" },
  { title: "User", cell: (job) => job.user, sort: "user" },
  { title: "Needs", cell: needs },
  { title: "Done", cell: (job) => `${number(job.count - job.counts.pending - job.counts.running)} of ${number(job.count)}` },
  { title: "Age", cell: (job) => elapsed(job.submitted), sort: "age" },
  { title: "Reason", cell: (job) => note(job.reason) },
];

export default async function jobs(route) {
  const [queue, user, text] = ["queue", "user", "search"].map((key) => (route.query[key] ?? "").trim());
  const search = text.replace(/^(job-\d+)\.\d+$/, "$1"); // a task's id finds its job
  const state = oneOf(["", ...STATES], route.query.state), view = paging(route, "", PAGE, "-id");
  view.sort = oneOf(COLUMNS.map((column) => column.sort).filter(Boolean), view.sort);
  const [{ items, total }, counts] = await Promise.all([
    getPage("jobs", { all: true, state, queue, user, search, ...queryOf(view) }),
    get("counts", { queue, user, search }),
  ]);
  const tab = (value, label, count = 0) => [value, [label, h("small", {}, number(count))]];
  const tabs = [tab("", "all", sum(Object.values(counts))), ...STATES.map((name) => tab(name, name, counts[name]))];
  const filters = { search: "Name or id", queue: "Queue, such as root.ml", user: "User" };
  return card("Jobs", choices(route, "state", tabs, state, { from: "" }),
    h("div.filters", {}, Object.entries(filters).map(([key, label]) => field(route, key, label, { from: "" }))),
    total ? h("div.jobs", {}, table(view, COLUMNS, items, total)) : empty("No job matches."));
}

function name(job) {
  const text = job.name || job.command.join(" ").slice(0, SEARCHED_LENGTH);
  return h("span.name", { title: text }, text);
}

const hasHiddenFailure = (job) => job.counts.failed > 0 && job.state !== "failed";
const failures = (job) => h("a.pill", { href: `#/jobs/${job.id}?state=failed`, "data-state": "failed" }, `${number(job.counts.failed)} failed`);
