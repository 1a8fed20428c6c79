// The parts that several pages share.

import { h } from "./dom.js";
import { amount, colour, duration, leafName, number } from "./format.js";

export const percent = (part, whole) => `${Math.min((100 * part) / (whole || 1), 100)}%`;
export const pill = (state) => h("span.pill", { "data-state": state }, state);
export const swatch = (queue) => h("i.swatch", { style: `background: ${colour(queue)}` });
export const jobLink = (id) => h("a.id", { href: `#/jobs/${encodeURIComponent(id)}` }, id);
export const empty = (text) => h("p.empty", {}, text);

export function card(title, controls, ...content) {
  return h("section.card", {}, h("div.title", {}, h("h2", {}, title), controls), content);
}

export function table(columns, rows) {
  const head = h("thead", {}, h("tr", {}, columns.map((name) => h("th", {}, name))));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, n) => h("td", { "data-label": columns[n] }, cell))));
  return h("div.scroll", {}, h("table", {}, head, h("tbody", {}, body)));
}

// Links that each set one parameter of the current page.
export function choices(route, key, options, selected, reset = {}) {
  const link = ([value, label]) =>
    h("a", { href: route.with({ ...reset, [key]: value }), "aria-current": value === selected && "true" }, label);
  return h("nav.choices", {}, options.map(link));
}

export function pager(route, key, offset, size, total) {
  if (total <= size) return null;
  const step = (label, to, possible) => h("a.button", { href: possible && route.with({ [key]: to }) }, label);
  const range = `${number(offset + 1)} to ${number(Math.min(offset + size, total))} of ${number(total)}`;
  return h("div.pager", {}, range, step("Previous", Math.max(offset - size, 0), offset > 0), step("Next", offset + size, offset + size < total));
}

// A bar whose full width is `whole`, with a segment in each queue's colour for what it holds.
export function stackedBar(name, parts, whole, foreign = 0) {
  const part = (title, value, background) =>
    value > 0 && h("i", { title: `${title}: ${amount(name, value)}`, style: `width: ${percent(value, whole)}; background: ${background}` });
  const segments = Object.entries(parts).map(([queue, held]) => part(queue, held[name], colour(queue)));
  return h("div.bar", {}, segments, part("foreign work", foreign, "var(--faint)"));
}

export function legend(queues) {
  return h("div.legend", {}, queues.map((queue) => h("span", {}, swatch(queue), leafName(queue))));
}

export function waterfall(spans) {
  if (!spans.length) return empty("No spans: not begun, not sampled, or older than the store.");
  const begin = Math.min(...spans.map((span) => span.start));
  const length = Math.max(...spans.map((span) => span.end)) - begin || 1e-6;
  const row = (span) => {
    const service = span.service.replace("raykorn-", "");
    const style = `margin-left: ${(99 * (span.start - begin)) / length}%; width: ${(99 * (span.end - span.start)) / length}%`;
    return h("div.span", { "data-service": service, "data-error": Boolean(span.error) },
      h(span.parent_id ? "span.child" : "b", {}, span.name),
      h("span.muted", {}, service),
      h("div.track", {}, h("i", { style })),
      h("span.time", {}, duration(span.end - span.start)),
      h("span.note", {}, notes(span)));
  };
  return h("div.scroll", {}, h("div.waterfall", {}, spans.map(row)));
}

function notes({ attributes, error }) {
  const get = (name) => attributes[`raykorn.${name}`];
  const found = [
    get("open") && "so far",
    get("attempt") > 1 && `attempt ${get("attempt")}`,
    get("waited_for") && `waited: ${get("waited_for")}`,
    get("by") && `by ${get("by")}`,
    get("victims") && `evicted ${get("victims")}`,
    get("node") && `node ${get("node")}`,
    get("gpus") && `GPU ${get("gpus")}`,
    error,
  ];
  return found.filter(Boolean).join(" · ");
}

export function jaegerLink(status, trace) {
  const usable = trace && /^https?:\/\//.test(status.jaeger_url ?? "");
  return usable && h("a.button", { href: `${status.jaeger_url}/trace/${trace}`, target: "_blank" }, "Open in Jaeger");
}
