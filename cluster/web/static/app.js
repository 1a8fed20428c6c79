// Routing, signing in, and redrawing the current page at intervals.

import actors from "./actors.js";
import { ApiError, get, hasToken, signIn, signOut } from "./api.js";
import { h, patch } from "./dom.js";
import job from "./job.js";
import jobs from "./jobs.js";
import nodes from "./nodes.js";
import overview from "./overview.js";

const PAGES = { "": ["Overview", overview], jobs: ["Jobs", jobs], nodes: ["Nodes", nodes], actors: ["Actors", actors] };
const REFRESH_MS = 1500;

const [header, main] = ["header", "main"].map((name) => document.querySelector(name));
let timer; // for the next redraw
let latestRoute; // of the newest call of draw(); older calls discard what they fetched
let shownPath; // of the page that is on screen

// The URL's fragment, such as #/jobs/job-7?task=2, as a page, an id and a query.
function currentRoute() {
  const [path, search] = location.hash.slice(1).split("?");
  const [, page = "", id] = path.split("/");
  const query = Object.fromEntries(new URLSearchParams(search));
  const route = {
    path, id, query,
    page: Object.hasOwn(PAGES, page) ? page : "",
    // The link to this page with some parameters changed. An empty value removes one.
    with(changes) {
      const kept = Object.entries({ ...currentRoute().query, ...changes }).filter(([, value]) => value !== "");
      return `#${path || "/"}?${new URLSearchParams(kept)}`;
    },
    replace: (changes) => location.replace(route.with(changes)),
    redrawAfter: (promise) => promise.catch((error) => alert(error.message)).then(draw),
  };
  return route;
}

async function draw() {
  clearTimeout(timer);
  if (location.hash.startsWith("#token=")) {
    signIn(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/");
  }
  if (!hasToken()) return askForToken("");
  const route = (latestRoute = currentRoute());
  let status, content, problem;
  try {
    status = await get("status");
    if (route === latestRoute) drawHeader(route, status);
    content = await (route.id ? job : PAGES[route.page][1])(route, status);
  } catch (error) {
    if (error.status === 401) return askForToken("That token is not valid.");
    const timedOut = ["TimeoutError", "AbortError"].includes(error.name);
    if (!(error instanceof ApiError || timedOut || error.message.match(/fetch|load/i))) console.error(error);
    problem = error instanceof ApiError ? error.message : `The scheduler ${timedOut ? "did not answer in time" : "cannot be reached"}.`;
  }
  if (route !== latestRoute) return; // a newer draw has started
  if (!status) drawHeader(route, null);
  if (route.path !== shownPath) main.replaceChildren(h("div"), h("div.page"));
  shownPath = route.path;
  const webhook = status?.admission_error && `The admission webhook: ${status.admission_error}`;
  const config = status?.config_error && `The configuration: ${status.config_error}`;
  // After a failure the last content stays on screen, below the error.
  patch(main.firstChild, [problem, config, webhook].filter(Boolean).map((text) => h("p.problem", { role: "alert" }, text)));
  if (content) patch(main.lastChild, [content]);
  timer = setTimeout(drawIfVisible, REFRESH_MS);
}

function drawIfVisible() {
  if (!document.hidden) draw();
}

function drawHeader(route, status) {
  const link = ([page, [title]]) => h("a", { href: `#/${page}`, "aria-current": page === route.page && "page" }, title);
  const dot = (actor) => h("span", { "data-state": actor.state, title: actor.state }, h("i.dot"), actor.name);
  patch(header, [
    h("a.brand", { href: "#/" }, h("img", { src: "console/logo.svg", alt: "" }), "Raykorn"),
    h("nav", {}, Object.entries(PAGES).map(link)),
    h("a.health", { href: "#/actors" }, status ? status.actors.map(dot) : dot({ name: "offline", state: "failed" })),
    h("button", { onclick: () => askForToken("") }, "Sign out"),
  ]);
  document.title = `${route.id ?? PAGES[route.page][0]} · Raykorn`;
}

function askForToken(problem) {
  clearTimeout(timer);
  signOut();
  latestRoute = shownPath = null;
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.token.value);
    draw();
  };
  header.replaceChildren();
  main.replaceChildren(
    h("form.card.sign-in", { onsubmit },
      h("h1.brand", {}, h("img", { src: "console/logo.svg", alt: "" }), "Raykorn"),
      h("p.muted", {}, "Paste what ", h("code", {}, "raykorn token"), " prints, or open the link from ", h("code", {}, "raykorn console"), "."),
      h("input", { type: "password", name: "token", "aria-label": "Token", placeholder: "Token", autocomplete: "current-password", required: true, autofocus: true }),
      problem && h("p.problem", { role: "alert" }, problem),
      h("button.primary", {}, "Sign in")));
}

addEventListener("hashchange", draw);
document.addEventListener("visibilitychange", () => {
  if (hasToken()) drawIfVisible();
});
draw();
