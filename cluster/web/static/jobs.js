// The Jobs page: the list of jobs, with filters.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amounts, elapsed, leafName, number } from "./format.js";
import { card, choices, empty, jobLink, pill, swatch, table } from "./widgets.js";

const PAGE = 50;
const STATES = ["pending", "running", "succeeded", "failed", "cancelled"];

export default async function jobs(route) {
  const { state = "", queue = "", user = "", search = "", after } = route.query;
  const [found, counts] = await Promise.all([
    get("jobs", { all: true, order: "newest", limit: PAGE + 1, state, queue, user, search, after }),
    get("counts", { queue, user, search }),
  ]);
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const tab = (value, label, count = 0) => [value, [label, h("small", {}, number(count))]];
  const tabs = choices(route, "state", [tab("", "all", total), ...STATES.map((name) => tab(name, name, counts[name]))], state, { after: "" });
  const field = (key, placeholder) =>
    h("input", {
      type: "search", name: key, placeholder, "aria-label": placeholder, value: route.query[key] ?? "",
      oninput: (event) => route.replace({ [key]: event.target.value, after: "" }),
    });
  const shown = found.slice(0, PAGE);
  return card("Jobs", tabs,
    h("div.filters", {}, field("search", "Name or id"), field("queue", "Queue, such as root.ml"), field("user", "User")),
    shown.length
      ? h("div.jobs", {}, table(["Job", "Name", "State", "Queue", "User", "Needs", "Done", "Age", "Reason"], shown.map(row)))
      : empty("No job matches."),
    (after || found.length > PAGE) && h("div.pager", {},
      h("a.button", { href: Boolean(after) && route.with({ after: "" }) }, "Newest"),
      h("a.button", { href: found.length > PAGE && route.with({ after: shown.at(-1).id.replace("job-", "") }) }, "Older")));
}

export function needs(job) {
  if (job.groups.length) return job.groups.map((group) => `${group.count} ${group.name}`).join(" + ");
  return `${job.count * (job.bundles || 1)} × ${amounts(job.resources)}`;
}

function row(job) {
  const name = job.name || job.command.join(" ");
  const done = job.count - job.counts.pending - job.counts.running;
  return [
    jobLink(job.id),
    h("span.name", { title: name }, name),
    pill(job.state),
    [swatch(job.queue), leafName(job.queue)],
    job.user,
    needs(job),
    `${number(done)} of ${number(job.count)}`,
    elapsed(job.submitted),
    h("span.reason", {}, job.reason),
  ];
}
