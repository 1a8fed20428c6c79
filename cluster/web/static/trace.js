// A trace as a tree of spans, each with a bar that shows when it ran.

import { h } from "./dom.js";
import { duration, number } from "./format.js";
import { empty, jobLink, nodeLink } from "./widgets.js";

// After a job's first tasks, only those that failed are shown.
const FIRST_SHOWN = 100, MAX_SHOWN = 500;

export function waterfall(spans, status) {
  if (!spans.length) return empty("No spans: not begun, not sampled, or older than the store.");
  const begin = Math.min(...spans.map((span) => span.start));
  const length = Math.max(...spans.map((span) => span.end)) - begin || 1e-6;
  const row = ([depth, span]) => {
    const service = span.service.replace("raykorn-", "");
    const style = `margin-left: ${(99 * (span.start - begin)) / length}%; width: ${(99 * (span.end - span.start)) / length}%`;
    return h("div.span", { "data-service": service, "data-error": Boolean(span.error) },
      h(depth ? "span.label" : "b", { style: `--depth: ${depth}` }, label(span)),
      h("span.muted", {}, service),
      h("div.track", {}, h("i", { style })),
      h("span.time", {}, duration(span.end - span.start)),
      h("span.note", {}, notes(span, status)));
  };
  const rows = depthFirst(spans), isNotable = ([, span]) => span.error || span.name !== "task";
  const shown = [...rows.slice(0, FIRST_SHOWN), ...rows.slice(FIRST_SHOWN).filter(isNotable)].slice(0, MAX_SHOWN);
  return [
    h("div.scroll", {}, h("div.waterfall", {}, shown.map(row))),
    shown.length < rows.length && h("p.muted", {}, `${number(rows.length - shown.length)} more spans are not shown here.`),
  ];
}

export function jaegerLink(status, trace, text = "Open in Jaeger", kind = "button") {
  const usable = trace && /^https?:\/\//.test(status.jaeger_url ?? "");
  return usable && h(`a.${kind}`, { href: `${status.jaeger_url}/trace/${trace}`, target: "_blank" }, text);
}

// Each span with its depth. One whose parent is missing goes under the root.
function depthFirst(spans) {
  const known = new Set(spans.map((span) => span.span_id));
  const parentOf = ({ parent_id }) => (parent_id && !known.has(parent_id) ? "missing" : parent_id);
  const children = Map.groupBy(spans.toSorted((a, b) => a.start - b.start || a.end - b.end), parentOf);
  const walk = (id, depth) => (children.get(id) ?? []).flatMap((span) => [[depth, span], ...walk(span.span_id, depth + 1)]);
  return [...walk(null, 0), ...walk("missing", 1)];
}

function label({ name, attributes }) {
  if (name === "task") return jobLink(attributes["raykorn.task"]);
  return name === "attempt" ? `attempt ${attributes["raykorn.attempt"]}` : name;
}

function notes({ attributes, error }, status) {
  const get = (name) => attributes[`raykorn.${name}`];
  const inJaeger = (event) => jaegerLink(status, get(`${event}_trace`), `its ${event} in Jaeger`, "id");
  const found = [
    get("open") && "so far",
    get("change"),
    get("cause"),
    get("waited_for") && `waited: ${get("waited_for")}`,
    get("by") && `by ${get("by")}`,
    get("victims") && `evicted ${get("victims")}`,
    !get("cause") && get("node") && ["node ", nodeLink(get("node"))],
    get("gpus") && `GPU ${get("gpus")}`,
    get("cause") && h("a.id", { href: `#/actors?${new URLSearchParams({ actor: get("actor") })}` }, `epoch ${get("epoch")}`),
    inJaeger("stop"),
    inJaeger("start"),
    error,
  ];
  return found.filter(Boolean).flatMap((part, index) => [index > 0 && " · ", part]);
}
