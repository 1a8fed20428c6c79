// The buttons that change a job or one of its tasks. Each is shown only to those who may use it.

import { post } from "./api.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { jobLink } from "./widgets.js";

// On Kubernetes, a job can only be cancelled.
export function jobControls(route, { job, may_change, may_release }, status) {
  if (!may_change) return null;
  const isLive = !job.finished, onRay = status.backend !== "kubernetes";
  const canRerun = onRay && !job.pty && !job.submission_id;
  const control = (label, action, done, question) => button(route, label, () => apply(job.id, action, done), question);
  const rerun = (failed) => async () => {
    const { id, warnings } = await post(`jobs/${job.id}/rerun`, { failed });
    return ["Submitted as ", jobLink(id), ".", warnings.map((warning) => ` Note: ${warning}.`)];
  };
  const unsuccessful = job.count - job.counts.succeeded;
  return [
    isLive && onRay && !job.held_by && control("Hold", "hold", "is held"),
    isLive && job.held_by && may_release && control("Release", "release", "is released"),
    isLive && onRay && h("button", { onclick: () => askForPriority(route, job) }, "Priority"),
    job.counts.running > 0 && onRay && !job.pty &&
      control("Requeue", "requeue", "is requeued", `Stop ${plural(job.counts.running, "running task")} of ${job.id}, to wait again?`),
    !isLive && canRerun && unsuccessful > 0 && job.counts.succeeded > 0 && !job.gang &&
      button(route, "Rerun failed", rerun(true), `Submit ${plural(unsuccessful, "task")} of ${job.id} again?`),
    canRerun && button(route, "Rerun", rerun(false), `Submit all of ${job.id} again?`),
    isLive && control("Cancel job", "cancel", "is cancelled", `Cancel ${job.id}?`),
  ];
}

export function taskControls(route, { job, may_change }, task, status) {
  const control = (label, action, done) => button(route, `${label} task`, () => apply(task.id, action, done), `${label} ${task.id}?`);
  return may_change && job.count > 1 && !job.gang && [
    task.state === "running" && status.backend !== "kubernetes" && control("Requeue", "requeue", "is requeued"),
    ["pending", "running"].includes(task.state) && control("Cancel", "cancel", "is cancelled"),
  ];
}

// Release takes the place of Hold, and so also its focus.
function button(route, label, change, question) {
  const onclick = () => (!question || confirm(question)) && route.act(change);
  return h(label.startsWith("Cancel") ? "button.danger" : "button", { onclick, "data-focus": label.replace("Release", "Hold") }, label);
}

async function apply(id, action, done) {
  const { changed, cancelled } = await post(`jobs/${id}/${action}`);
  return changed || cancelled ? `${id} ${done}.` : `There was nothing to ${action} in ${id}.`;
}

function askForPriority(route, job) {
  const answer = prompt(`The priority of ${job.id}. A higher one goes first.`, job.priority)?.trim();
  if (answer) {
    route.act(async () => {
      if (!/^[+-]?\d+$/.test(answer)) throw new Error(`A priority is a whole number, and not "${answer}".`);
      const { changes } = await post(`jobs/${job.id}/update`, { priority: Number(answer) });
      return `${job.id}: ${changes.join("; ") || "nothing has changed"}.`;
    });
  }
}
