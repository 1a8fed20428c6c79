// The Usage page: the resource-hours of a period, with what was used beside what was granted.

import { get } from "./api.js";
import { h } from "./dom.js";
import { MEMORY, hours, isWithin, resourceName, resourceNames, sum } from "./format.js";
import { paging, wholeTable } from "./table.js";
import { card, choices, empty, field, leafLink, meter } from "./widgets.js";

const PAGE = 50, DAY = 86_400;
const PERIODS = [["1", "24 hours"], ["7", "7 days"], ["30", "30 days"], ["month", "This month"]];
const GROUPS = [["", "Queue and user"], ["queue", "Queue"], ["user", "User"]];

export default async function usage(route) {
  const { period = "7", by = "", queue = "", first, last } = route.query;
  const range = first || last ? betweenDays(first, last) : latest(period);
  const isBackwards = range.until < range.since;
  const path = queue.toLowerCase().replace(/^(?!root(\.|$))/, "root.").replace(/\.$/, "");
  const found = isBackwards ? [] : (await get("usage", range)).filter((row) => isWithin(row.queue, path));
  const rows = [...Map.groupBy(found, (row) => (by === "queue" || by === "user" ? row[by] : row)).values()].map(merge);
  const whole = merge(found), names = resourceNames(whole.hours);

  const resource = (name) => ({ title: title(name), cell: (row) => usedOfGranted(row, name), sort: (row) => row.hours[name] ?? 0 });
  const columns = [
    by !== "user" && { title: "Queue", cell: (row) => leafLink(row.queue), sort: (row) => row.queue },
    by !== "queue" && { title: "User", cell: (row) => row.user, sort: (row) => row.user },
    ...names.map(resource),
  ].filter(Boolean);
  const tile = (name) => h("div.tile", {}, h("h3", {}, title(name)), h("p", {}, hours(whole.hours[name])), usedOfGranted(whole, name));
  const day = (key, label) => h("label.muted", {}, `${label} `, field(route, key, `${label} this day`, { from: "" }, "date"));
  return [
    card("Usage", choices(route, "period", PERIODS, first || last ? null : period, { first: "", last: "", from: "" }),
      h("div.filters", {},
        choices(route, "by", GROUPS, by, { from: "" }), field(route, "queue", "Queue, such as root.ml", { from: "" }), day("first", "From"), day("last", "To")),
      h("div.tiles", {}, names.map(tile)),
      rows.length ? wholeTable(paging(route, "", PAGE), columns, rows) : empty(isBackwards ? "The period ends before it begins." : "Nothing ran in this period.")),
  ];
}

const title = (name) => (name === MEMORY ? "GiB-hours" : `${resourceName(name)}-hours`);

function latest(period) {
  const now = new Date();
  if (period === "month") return { since: Date.UTC(now.getUTCFullYear(), now.getUTCMonth()) / 1000 }; // as budgets count it
  return { since: Math.max(Math.floor(now / 1000) - (Number(period) || 7) * DAY, 0) };
}

// Both days count whole, in the reader's time zone.
function betweenDays(first, last) {
  const seconds = (day, time) => Math.max(new Date(`${day}T${time}`) / 1000, 0);
  return { since: seconds(first, "00:00") || 0, until: seconds(last, "23:59:59") || undefined };
}

function merge(rows) {
  const added = (part) => {
    const names = new Set(rows.flatMap((row) => Object.keys(row[part])));
    return Object.fromEntries([...names].map((name) => [name, sum(rows.map((row) => row[part][name]))]));
  };
  return { ...rows[0], hours: added("hours"), used: added("used") };
}

function usedOfGranted(row, name) {
  const granted = row.hours[name], used = row.used[name];
  if (!granted) return null;
  const measured = used === undefined ? "no use measured" : `${hours(used)} ${name === MEMORY ? "at peak" : "used"} · ${Math.round((100 * used) / granted)}%`;
  return meter(`${hours(granted)} granted`, measured, used ?? 0, granted);
}
