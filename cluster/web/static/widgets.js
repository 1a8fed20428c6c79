// The parts that several pages share.

import { h } from "./dom.js";
import { amount, colour, leafName } from "./format.js";
import { linkTo } from "./route.js";

const TYPING_PAUSE_MS = 200;

export const percent = (part, whole) => `${Math.min((100 * part) / (whole || 1), 100)}%`;
export const pill = (state) => h("span.pill", { "data-state": state }, state);
export const swatch = (queue) => h("i.swatch", { style: `background: ${colour(queue)}` });
export const jobLink = (id) => h("a.id", { href: linkTo("jobs", id) }, id);
export const nodeLink = (name) => h("a.id", { href: linkTo("nodes", name) }, name);
export const queueLink = (path, label = path) => h("a.id", { href: linkTo("queues", path) }, label);
export const leafLink = (path) => [swatch(path), queueLink(path, leafName(path))];
export const commas = (parts) => parts.flatMap((part, index) => [index > 0 && ", ", part]);
export const note = (text) => h("span.reason", {}, text);
export const empty = (text) => h("p.empty", {}, text);

// Its id is the first word of its title, so that a link can name it in `data-show`.
export function card(title, controls, ...content) {
  const id = title.split(" ")[0].toLowerCase();
  return h("section.card", { id, tabindex: -1 }, h("div.title", {}, h("h2", {}, title), controls), content);
}

// patch() matches elements by position, so a card that comes and goes needs a place that stays.
export const maybe = (content) => h("div", {}, content);

// The first card of the page about one job, queue or node.
export function heading(title, buttons, ...content) {
  return h("section.card.heading", {}, h("div.title", {}, h("h1", {}, title), h("div.controls", {}, buttons)), content);
}

export const notFound = (noun, details) => heading(`No such ${noun}`, null, h("p.muted", {}, details));

// Those with no value are left out.
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return h("dl", {}, given.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

// Links that each set one parameter of the current page.
export function choices(route, key, options, selected, reset = {}) {
  const link = ([value, label]) =>
    h("a", { href: route.with({ ...reset, [key]: value }), "aria-current": value === selected && "true", "data-focus": `${key} ${value}` }, label);
  return h("nav.choices", {}, options.map(link));
}

// A field that sets one parameter of the current page as someone types.
let typing;
export function field(route, key, label, reset = {}, type = "search") {
  const oninput = ({ target }) => {
    history.replaceState(history.state, "", route.with({ ...reset, [key]: target.value }));
    clearTimeout(typing);
    typing = setTimeout(() => route.replace({}), TYPING_PAUSE_MS);
  };
  return h("input", { type, name: key, maxlength: 1000, placeholder: label, "aria-label": label, value: route.query[key] ?? "", oninput });
}

// A bar whose full width is `whole`, with a segment in each queue's colour for what it holds.
export function stackedBar(name, parts, whole, foreign = 0) {
  const part = (title, value, background) =>
    value > 0 && h("i", { title: `${title}: ${amount(name, value)}`, style: `width: ${percent(value, whole)}; background: ${background}` });
  const segments = Object.entries(parts).map(([queue, held]) => part(queue, held[name], colour(queue)));
  return h("div.bar", {}, segments, part("foreign work", foreign, "var(--faint)"));
}

// Two figures above a bar that shows how much of the whole the part is.
export function meter(left, right, part, whole, fill = "var(--accent)") {
  return h("div.meter", {}, h("div.figures", {}, h("b", {}, left), h("span.muted", {}, right)),
    h("div.bar", {}, h("i", { style: `width: ${percent(part, whole)}; background: ${fill}` })));
}

export function legend(queues) {
  return h("div.legend", {}, queues.map((queue) => h("span", {}, swatch(queue), leafName(queue))));
}
