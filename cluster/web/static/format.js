// Amounts, durations and log text as the console shows them.

export const CPU = "vcore", GPU = "nvidia.com/gpu", MEMORY = "memory";

export const STATES = ["pending", "running", "succeeded", "failed", "cancelled"];

const NAMES = { [CPU]: "CPU", [GPU]: "GPU" };
const COLOURS = 8;

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });
export const resourceName = (name) => NAMES[name] ?? name;
export const leafName = (queue) => queue.replace(/^root\./, "");

export function amount(name, value = 0) {
  if (name !== MEMORY || value < 1024) return number(value);
  const power = Math.min(Math.floor(Math.log2(value) / 10), 5);
  return `${number(Number((value / 1024 ** power).toPrecision(3)))} ${" KMGTP"[power]}iB`;
}

export function amounts(resources) {
  const show = ([name, value]) => `${amount(name, value)} ${name === MEMORY ? "" : resourceName(name)}`;
  return Object.entries(resources).map((entry) => show(entry).trim()).join(", ");
}

// The resources' names: CPU, GPU and memory first, and then the others by name.
export function resourceNames(resources) {
  const usual = [CPU, GPU, MEMORY].filter((name) => name in resources);
  return [...new Set([...usual, ...Object.keys(resources).sort()])];
}

export function duration(seconds) {
  if (seconds < 1) return `${Number((Math.max(seconds, 0) * 1000).toPrecision(2))} ms`;
  if (seconds < 60) return `${Math.min(Number(seconds.toPrecision(2)), 59)} s`;
  const minutes = Math.floor(seconds / 60), hours = Math.floor(minutes / 60);
  if (!hours) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export const dateTime = (time) => new Date(time * 1000).toLocaleString("sv"); // as in 2027-01-31 09:30:00
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
export const shellQuote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
export const isWithin = (queue, above) => `${queue}.`.startsWith(`${above}.`);

export function hours(value) {
  return value > 0 && value < 0.001 ? "<0.001" : value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 3 : 1 });
}

export function needs(job) {
  if (job.groups.length) return job.groups.map((group) => `${group.count} ${group.name}`).join(" + ");
  return `${number(job.count * (job.bundles || 1))} × ${amounts(job.resources)}`;
}

export const elapsed = (start, end) => (start ? duration((end ?? Date.now() / 1000) - start) : "");

// The text as a terminal would leave it: without escape sequences or control characters, and with
// only the last state of a line that a progress bar rewrote.
export function withoutEscapes(text) {
  return text
    .replace(/\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -~])/g, "")
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n")
    .replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, "");
}

// Each queue keeps the colour that it first got, on every page.
const colourIndexes = new Map();
export function colour(queue) {
  if (!colourIndexes.has(queue)) colourIndexes.set(queue, colourIndexes.size % COLOURS);
  return `var(--series-${colourIndexes.get(queue)})`;
}
