// A task's log. It opens at its end and follows. With `find` in the query it shows the lines that
// match, and with `at` the part around that offset.

import { get, request } from "./api.js";
import { h } from "./dom.js";
import { number, withoutEscapes } from "./format.js";
import { count, oneOf } from "./route.js";
import { card, choices, empty, field } from "./widgets.js";

const WINDOW = 200_000, BEFORE = 20_000; // bytes: how many are shown, and how many of them precede `at`
const SHORTEST_READ = 8, LONGEST_READ = 2 ** 20;
const MAX_MATCHES = 500;
const RUNS_LISTED = 20; // a task lists its latest so many attempts, and earlier ones may have logs too

let followed = {}; // the part that is on screen, which stays while the reader has scrolled up
let searched = {}; // the matches so far, and where to go on
let scrolledFor; // the `data-part` of the log that was last scrolled into position

export async function logCard(route, task, buttons) {
  const title = `Log of ${task.id}`, { find, at } = route.query;
  const attempts = attemptsOf(task), attempt = count(route.query.attempt) || attempts.at(-1);
  let source, shown;
  try {
    source = await chooseSource(task, attempt, route.query.stream);
    shown = await (find ? matches(route, source, find) : at ? around(route, source, count(at)) : end(route, source, task));
  } catch (error) {
    if (error.status !== 404) throw error;
    return card(title, h("div.controls", {}, buttons), empty(error.message));
  }
  const onchange = ({ target }) => (location.hash = route.with({ attempt: target.value, at: "" }));
  const option = (n) => h("option", { value: n, selected: n === attempt }, `attempt ${n}`);
  const controls = h("div.controls", {},
    field(route, "find", "Search this log", { at: "" }),
    h("span", {}, attempts.length > 1 && h("select", { name: "attempt", "aria-label": "Attempt", onchange }, attempts.map(option))),
    choices(route, "stream", [["stdout", "stdout"], ["stderr", "stderr"]], source.query.stream, { at: "" }),
    h("button", { onclick: () => route.act(() => download(source, task)) }, "Download"),
    buttons);
  return card(title, controls,
    h("pre.log", { tabindex: 0, "data-part": `${source.key} ${find} ${at}`, "data-follows": !find && !at }, shown.content),
    h("div.pager", {}, h("span", {}, shown.status), shown.links));
}

// Call this after each draw. patch() then keeps a log that is at its end there.
export function scrollNewLog() {
  const log = document.querySelector("pre.log");
  if (log && log.dataset.part !== scrolledFor) {
    const anchor = log.querySelector(".anchor");
    log.scrollTop = log.dataset.follows ? log.scrollHeight : anchor ? anchor.offsetTop - log.clientHeight / 3 : 0;
  }
  scrolledFor = log?.dataset.part;
}

function attemptsOf({ runs }) {
  const listed = runs.map(([attempt]) => attempt);
  const earlier = listed.length < RUNS_LISTED ? 0 : listed[0] - 1;
  return [...Array.from({ length: earlier }, (_, index) => index + 1), ...listed];
}

// Unless one is asked for, a failure or an earlier attempt opens its stderr, and an empty stream gives way to the other.
async function chooseSource(task, attempt, asked) {
  const source = (stream) => ({ path: `jobs/${task.id}/log`, query: { stream, attempt }, key: `${task.id} ${attempt} ${stream}` });
  if (asked) return source(oneOf(["stdout", "stderr"], asked));
  const both = (task.state === "failed" || attempt < task.attempt ? ["stderr", "stdout"] : ["stdout", "stderr"]).map(source);
  for (const one of both) if ((await request(one.path, { ...one.query, tail: SHORTEST_READ })).bytes.byteLength) return one;
  return source("stdout");
}

// Up to `size` bytes, with a line in place of each part that was dropped. `from` has an offset or a tail.
async function read({ path, query }, from, size) {
  const found = { parts: [], start: from.offset, end: from.offset, loss: null };
  while (size > 0) {
    const limit = Math.min(Math.max(size, SHORTEST_READ), LONGEST_READ);
    const { headers, bytes } = await request(path, { ...query, ...from, limit });
    const start = Number(headers.get("Log-Offset"));
    found.loss = headers.get("Log-Loss");
    if (start > found.end) found.parts.push(`\n[${number(start - found.end)} bytes were dropped]\n`);
    found.start ??= start;
    found.parts.push(bytes.slice(0, size));
    found.end = start + Math.min(bytes.byteLength, size);
    if (!bytes.byteLength) break;
    [from, size] = [{ offset: found.end }, size - bytes.byteLength];
  }
  return found;
}

const textOf = async ({ parts }) => withoutEscapes(await new Blob(parts).text());
const linkTo = (route, label, at) => h("a.button", { href: route.with({ at, find: "" }), "data-focus": `log ${label}` }, label);

async function end(route, source, task) {
  const log = document.querySelector("pre.log[data-follows]");
  const isPaused = log && followed.key === source.key && log.scrollTop + log.clientHeight < log.scrollHeight - 4;
  if (!isPaused) {
    const found = await read(source, { tail: WINDOW }, WINDOW);
    followed = { key: source.key, start: found.start, loss: found.loss, text: await textOf(found) };
  }
  const { start, loss, text } = followed, isLive = task.state === "running" && task.attempt === source.query.attempt;
  const status = [
    !text && !start && "Nothing has been written here.",
    loss && `The ${loss}.`,
    start > 0 && `${number(start)} earlier bytes are not shown.`,
    isLive && (isPaused ? "Scroll to the end to follow it." : "Following."),
  ];
  return { content: text, status: status.filter(Boolean).join(" "), links: start > 0 && [linkTo(route, "Beginning", 0), linkTo(route, "Earlier", earlier(start))] };
}

// The `at` of the part that ends at this offset.
const earlier = (offset) => Math.max(offset - WINDOW + BEFORE, 0);

async function around(route, source, at) {
  const start = Math.max(at - BEFORE, 0), size = WINDOW - BEFORE;
  const [before, after] = await Promise.all([read(source, { offset: start }, at - start), read(source, { offset: at }, size)]);
  const [, line, rest] = (await textOf(after)).match(/^([^\n]*)([^]*)$/);
  return {
    content: [before.end <= at && (await textOf(before)), h("mark.anchor", {}, line), rest],
    status: `Bytes ${number(start)} to ${number(after.end)}.`,
    links: [start > 0 && linkTo(route, "Earlier", earlier(start)), after.end >= at + size && linkTo(route, "Later", after.end), linkTo(route, "End", "")],
  };
}

async function matches(route, { path, query, key }, text) {
  let known = searched.key === key && searched.text === text ? searched : { key, text, matches: [], next: 0, more: false };
  if (!known.more) {
    const found = await get(`${path}/matches`, { ...query, text, offset: known.next });
    const all = [...known.matches.filter((match) => match.offset < known.next), ...found.matches];
    searched = known = { ...known, ...found, matches: all, more: found.more || all.length >= MAX_MATCHES };
  }
  const line = (match) => h("a", { href: route.with({ at: match.offset, find: "" }) }, marked(withoutEscapes(match.text), text), "\n");
  const size = known.matches.length;
  const status = size ? `${known.more ? "The first " : ""}${number(size)} matching line${size === 1 ? "" : "s"}. Click one to see it in place.` : "No line matches.";
  return { content: known.matches.map(line), status };
}

function marked(line, text) {
  const at = line.toLowerCase().indexOf(text.toLowerCase());
  return at < 0 ? line : [line.slice(0, at), h("mark", {}, line.slice(at, at + text.length)), line.slice(at + text.length)];
}

// It stops at the end that the log had when it began, since a task may write faster than we read.
async function download(source, task) {
  const { end } = await read(source, { tail: SHORTEST_READ }, SHORTEST_READ);
  const file = new Blob((await read(source, { offset: 0 }, end)).parts);
  const name = `${task.id}.${source.query.attempt ?? task.attempt}.${source.query.stream}.log`;
  const href = URL.createObjectURL(file);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return `Downloaded ${name}.`;
}
