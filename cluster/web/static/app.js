// Draws the page that the URL names, and draws it again at intervals.

import actors from "./actors.js";
import { ApiError, get, hasToken, signIn, signOut } from "./api.js";
import { h, patch } from "./dom.js";
import { headerOf, signInForm } from "./header.js";
import job from "./job.js";
import jobs from "./jobs.js";
import { scrollNewLog } from "./log.js";
import node from "./node.js";
import nodes from "./nodes.js";
import overview from "./overview.js";
import { leave, redraw } from "./position.js";
import queue from "./queue.js";
import { currentRoute } from "./route.js";
import usage from "./usage.js";
import { notFound } from "./widgets.js";

// Each page is an async function of the route and the session. `one` is for a route with an id.
const PAGES = {
  "": { title: "Overview", all: overview },
  queues: { title: "Queues", all: queue, one: queue, noun: "queue" },
  jobs: { title: "Jobs", all: jobs, one: job, noun: "job" },
  nodes: { title: "Nodes", all: nodes, one: node, noun: "node" },
  usage: { title: "Usage", all: usage },
  actors: { title: "Actors", all: actors },
};
const REFRESH_MS = 1500;
const REST = 3; // after a slow draw, the next waits so many times as long as that took

const [header, main] = ["header", "main"].map((name) => document.querySelector(name));
let timer; // for the next redraw
let latestRoute; // of the newest call of draw(); older calls discard what they fetched
let shownPath; // of the page that is on screen
let outcome; // of the last thing that the user did on this page: a text, and whether it failed

async function draw() {
  clearTimeout(timer);
  if (location.hash.startsWith("#token=")) {
    const token = location.hash.slice("#token=".length);
    history.replaceState(history.state, "", "#/");
    return tryToken(token);
  }
  if (!hasToken()) return askForToken("");
  const began = performance.now(), route = (latestRoute = { ...currentRoute(), replace, act });
  const page = Object.hasOwn(PAGES, route.page) ? PAGES[route.page] : {};
  let session, content, problem;
  try {
    const [status, me] = await Promise.all([get("status"), get("whoami")]);
    session = { status, me };
    if (route === latestRoute) drawHeader(route, session);
    const show = route.id ? page.one : page.all;
    content = show ? await show(route, session) : notFound("page", location.hash);
  } catch (error) {
    if (route !== latestRoute) return;
    if (error.status === 401) return askForToken(notValid(error));
    if (!(error instanceof ApiError)) console.error(error);
    if (error.status === 404 && route.id) content = notFound(page.noun, error.message);
    else problem = error instanceof ApiError ? error.message : `The console has a fault: ${error.message}`;
  }
  if (route !== latestRoute) return; // a newer draw has started
  if (!session) drawHeader(route, null);
  redraw(() => {
    if (route.path !== shownPath) main.replaceChildren(h("div"), h("div.page"), h("div.outcome"));
    shownPath = route.path;
    patch(main.children[0], problems(problem, session?.status));
    if (content) patch(main.children[1], [content]); // after a failure the last content stays, below the error
    patch(main.children[2], [outcome && outcomeBox(outcome)]);
  });
  main.ariaBusy = null;
  scrollNewLog();
  timer = setTimeout(drawIfVisible, problem ? REFRESH_MS : Math.max(REFRESH_MS, REST * (performance.now() - began)));
}

function drawIfVisible() {
  if (!document.hidden) draw();
}

function drawHeader(route, session) {
  patch(header, headerOf(PAGES, route, session, () => {
    signOut();
    draw();
  }));
  document.title = `${route.id || (PAGES[route.page]?.title ?? "No such page")} · Raykorn`;
}

function problems(problem, status) {
  const webhook = status?.admission_error && `The admission webhook: ${status.admission_error}`;
  const config = status?.config_error && `The configuration: ${status.config_error}`;
  return [problem, config, webhook].filter(Boolean).map((text) => h("p.problem", { role: "alert" }, text));
}

function outcomeBox({ text, failed }) {
  const onclick = (event) => {
    outcome = null;
    event.target.parentNode.remove();
  };
  return h("p", { role: failed ? "alert" : "status" }, h("span", {}, text), h("button", { onclick }, "Dismiss"));
}

// Changes the query with no new entry in the history, as while someone types.
function replace(changes) {
  history.replaceState(history.state, "", currentRoute().with(changes));
  draw();
}

// Runs a change to the cluster, which resolves to what to tell the user.
async function act(change) {
  outcome = await change().then((text) => ({ text }), (error) => ({ text: error.message, failed: true }));
  draw();
}

const notValid = (error) => `That token is not valid: ${error.message}.`;

async function tryToken(token) {
  try {
    await signIn(token);
  } catch (error) {
    if (!hasToken() || main.querySelector(".sign-in")) return askForToken(notValid(error));
    outcome = { text: notValid(error), failed: true };
  }
  draw();
}

function askForToken(problem) {
  clearTimeout(timer);
  latestRoute = shownPath = outcome = null;
  header.replaceChildren();
  main.ariaBusy = null;
  patch(main, [signInForm(problem, tryToken)]); // another tab may cause this while someone types here
  main.querySelector("input").focus();
}

addEventListener("hashchange", () => {
  const isNewPage = currentRoute().path !== shownPath;
  if (isNewPage) outcome = null;
  leave(isNewPage);
  main.ariaBusy = "true";
  draw();
});
addEventListener("storage", draw); // another tab has signed in or out
document.addEventListener("visibilitychange", () => {
  if (hasToken()) drawIfVisible();
});
draw();
