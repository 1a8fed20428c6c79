// The page of one queue: its usage and limits, its budgets, its users and its policies.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, dateTime, duration, hours, number, plural, resourceName, resourceNames } from "./format.js";
import { jobCounts, queueTree, treeLegend } from "./queue-tree.js";
import { paging, wholeTable } from "./table.js";
import { card, empty, facts, heading, maybe, meter, note, pill, queueLink } from "./widgets.js";

const PAGE = 20;

export default async function queue(route) {
  const details = await get(`queues/${encodeURIComponent(route.id || "root")}`);
  const { queue, above, children, child_count } = details, chain = [...above, queue];
  const [byLeaf, byUser] = await Promise.all(["queue", "user"].map((by) => get(`counts/${by}`, { queue: queue.name })));
  const budgets = chain.flatMap(({ name, budgets }) => budgets.map((budget) => ({ ...budget, queue: name })));
  const query = new URLSearchParams({ queue: queue.name });
  const title = h("span", {}, above.map(({ name }) => [queueLink(name, lastPart(name)), "."]), lastPart(queue.name));
  return [
    heading([title, queue.dynamic && pill("dynamic"), queue.draining && pill("draining")],
      [h("a.button", { href: `#/jobs?${query}` }, "Its jobs"), h("a.button", { href: `#/usage?by=user&${query}` }, "Its usage")],
      facts({ "May submit": whoMay(details.acls), "May manage its jobs": whoMay(details.acls.filter((acl) => acl.kind === "admin")) })),
    card(children.length ? "Now, with its children" : "Now", treeLegend(), queueTree(route, [queue, ...children], above, jobCounts(byLeaf)),
      child_count > children.length && h("p.muted", {}, `These are the first of ${number(child_count)}.`)),
    card("Limits", null, limits(route, chain), details.limits.length > 0 && userLimits(route, details.limits)),
    maybe(budgets.length > 0 && card("Budgets", null, budgetTable(route, budgets))),
    card("Users", null, users(route, details, byUser)),
    card("Policies", null, facts(inWords(details.policies, queue.leaf)), properties(route, details.properties)),
  ];
}

const lastPart = (path) => path.split(".").at(-1);

function whoMay(acls) {
  if (acls.some((acl) => acl.everyone)) return "everyone";
  const names = new Set(acls.flatMap(({ users, groups }) => [...users, ...groups.map((group) => `group ${group}`)]));
  return [...names].join(", ") || "nobody is named";
}

// A maximum is the lowest of the queue's own and those above it.
function limits(route, chain) {
  const queue = chain.at(-1);
  const tightest = (limitOf) => chain.filter((one) => limitOf(one) != null).reduce((a, b) => (a && limitOf(a) < limitOf(b) ? a : b), null);
  const rows = resourceNames(chain[0].max).map((name) => {
    const source = tightest((one) => one.max[name]), show = (value) => value != null && amount(name, value);
    const [used, guaranteed, max] = [queue.used[name] ?? 0, queue.guaranteed[name], source.max[name]].map(show);
    return { name: resourceName(name), used, guaranteed, max, source, isCapacity: source === chain[0] };
  });
  const source = tightest((one) => one.max_jobs);
  if (source) rows.push({ name: "jobs that have had a grant", used: number(queue.running_jobs), max: number(source.max_jobs), source });
  return wholeTable(paging(route, "limits.", PAGE), [
    { title: "Resource", cell: (row) => row.name, sort: (row) => row.name },
    { title: "Granted", cell: (row) => row.used },
    { title: "Guaranteed", cell: (row) => row.guaranteed },
    { title: "Maximum", cell: (row) => row.max },
    { title: "Set by", cell: (row) => (row.isCapacity ? "the cluster's capacity" : queueLink(row.source.name)) },
  ], rows);
}

function userLimits(route, limits) {
  const who = ({ kind, name }) => (name === "*" ? `each ${kind} with no limit by name` : `${kind} ${name}`);
  const most = ({ max, max_jobs }) => [amounts(max), max_jobs && plural(max_jobs, "job")].filter(Boolean).join(", ");
  return wholeTable(paging(route, "each.", PAGE), [
    { title: "For", cell: who, sort: who },
    { title: "At most", cell: most },
    { title: "Within", cell: (limit) => queueLink(limit.queue), sort: (limit) => limit.queue },
  ], limits);
}

function budgetTable(route, budgets) {
  const used = (budget) =>
    meter(`${hours(budget.used)} of ${hours(budget.hours)} h`, budget.left ? `${hours(budget.left)} h left` : "spent",
      budget.used, budget.hours, budget.left ? undefined : "var(--bad)");
  return wholeTable(paging(route, "budgets.", PAGE), [
    { title: "Resource", cell: (budget) => resourceName(budget.resource), sort: (budget) => budget.resource },
    { title: "Used", cell: used, sort: (budget) => budget.used / (budget.hours || 1) },
    { title: "Period", cell: (budget) => budget.period },
    { title: "Renews", cell: (budget) => budget.renews && dateTime(budget.renews) },
    { title: "Set by", cell: (budget) => queueLink(budget.queue), sort: (budget) => budget.queue },
  ], budgets);
}

function users(route, { queue, above, users: holdings }, counts) {
  const held = new Map(Object.entries(holdings)), jobs = new Map(Object.entries(counts));
  const names = [...new Set([...held.keys(), ...jobs.keys()])];
  if (!names.length) return empty("Nobody has an unfinished job here.");
  const share = (user, name) => held.get(user)?.[name] ?? 0, count = (user, state) => jobs.get(user)?.[state] ?? 0;
  const resource = (name) => ({
    title: resourceName(name),
    cell: (user) => meter(amount(name, share(user, name)), "", share(user, name), queue.used[name]),
    sort: (user) => share(user, name),
  });
  const inState = (title, state) => ({ title, cell: (user) => number(count(user, state)), sort: (user) => count(user, state) });
  return wholeTable(paging(route, "users.", PAGE, "user"), [
    { title: "User", cell: (user) => h("a.id", { href: `#/jobs?${new URLSearchParams({ queue: queue.name, user })}` }, user), sort: (user) => user },
    ...resourceNames((above[0] ?? queue).max).slice(0, 3).map(resource),
    inState("Running jobs", "running"),
    inState("Pending jobs", "pending"),
  ], names);
}

function inWords(policies, isLeaf) {
  const usualOrder = isLeaf && policies.app_order === "fifo" ? "oldest first" : "fair share";
  const order = policies.smallest_first ? `smallest first, for up to ${duration(policies.max_age)}` : usualOrder;
  const preempts = `after ${duration(policies.preemption_delay)}${policies.preemption === "fence" ? ", only within it" : ""}`;
  const orNone = (seconds) => (seconds ? duration(seconds) : "none");
  return {
    Order: policies.by_priority ? `priority, then ${order}` : order,
    Reservation: policies.reservation,
    "Run times": policies.learns_runtimes ? "predicted from earlier jobs" : "by time limit",
    "Half-life of past usage": orNone(policies.half_life),
    Preempts: preempts,
    "May be preempted": policies.preemption === "disabled" ? "never" : policies.min_runtime ? `after ${duration(policies.min_runtime)}` : "at any time",
    "Packs GPUs": policies.packs_gpus ? "yes" : "no",
    "Highest priority": policies.max_priority ?? "any",
    "Default time limit": orNone(policies.default_time_limit ?? policies.max_time_limit),
    "Longest time limit": orNone(policies.max_time_limit),
  };
}

function properties(route, found) {
  if (!found.length) return h("p.muted", {}, "No property is set, so these are the defaults.");
  return wholeTable(paging(route, "properties.", found.length), [
    { title: "Property", cell: (one) => h("code", {}, one.name), sort: (one) => one.name },
    { title: "Value", cell: (one) => note(one.value) },
    { title: "Set by", cell: (one) => queueLink(one.set_in), sort: (one) => one.set_in },
  ], found);
}
