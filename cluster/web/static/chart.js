// Usage over time, as areas stacked by queue, with a line for the cluster's capacity.

import { h } from "./dom.js";
import { amount, colour } from "./format.js";
import { empty, legend } from "./widgets.js";

const WIDTH = 1000, HEIGHT = 200, MAX_QUEUES = 12;

export function chart(samples, resource) {
  if (samples.length < 2) return empty("The first samples are being taken.");
  const first = samples[0].time, last = samples.at(-1).time;
  const sum = (sample, queues) => queues.reduce((total, queue) => total + (sample.used[queue]?.[resource] ?? 0), 0);
  const all = [...new Set(samples.flatMap((sample) => Object.keys(sample.used)))].sort();
  const totals = new Map(all.map((queue) => [queue, samples.reduce((total, s) => total + sum(s, [queue]), 0)]));
  const largest = all.filter((queue) => totals.get(queue)).sort((a, b) => totals.get(b) - totals.get(a));
  const queues = largest.slice(0, MAX_QUEUES).sort();
  const top = Math.max(...samples.map((s) => Math.max(s.capacity[resource] ?? 0, sum(s, all)))) || 1;

  // An SVG path that steps from each sample's value to the next.
  const line = (value) =>
    samples.map((s, index) => {
      const x = ((WIDTH * (s.time - first)) / (last - first)).toFixed(1), y = (HEIGHT * (1 - value(s) / top)).toFixed(1);
      return index ? `H${x}V${y}` : `M0 ${y}`;
    }).join("");
  // Each area includes those below it, which are drawn over it.
  const area = (included, fill) => h("path", { d: `${line((s) => sum(s, included))}V${HEIGHT}H0Z`, style: `fill: ${fill}` });
  const areas = queues.map((queue, index) => area(queues.slice(0, index + 1), colour(queue))).reverse();
  const shares = [1, 0.5, 0];
  const clock = (share) => new Date(1000 * (first + share * (last - first))).toLocaleTimeString("en-GB");
  return [
    h("div.chart", {},
      h("div.y", {}, shares.map((share) => h("span", {}, amount(resource, top * share)))),
      h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": "Use over time" },
        shares.map((share) => h("path.grid", { d: `M0 ${HEIGHT * share}H${WIDTH}` })),
        largest.length > queues.length && area(all, "var(--faint)"),
        areas,
        h("path.capacity", { d: line((s) => s.capacity[resource] ?? 0) })),
      h("div.x", {}, [0, 0.25, 0.5, 0.75, 1].map((share) => h("span", {}, clock(share))))),
    legend(queues),
  ];
}
