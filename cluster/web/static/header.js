// The header, and the form for signing in.

import { h } from "./dom.js";

const logo = () => h("img", { src: "console/logo.svg", alt: "" });

// The session is null while the scheduler cannot be reached.
export function headerOf(pages, route, session, signOut) {
  const link = ([page, { title }]) => h("a", { href: `#/${page}`, "aria-current": page === route.page && "page" }, title);
  const dot = (actor) => h("span", { "data-state": actor.state, title: actor.state }, h("i.dot"), actor.name);
  const groups = session?.me.groups.join(", ");
  return [
    h("a.brand", { href: "#/" }, logo(), "Raykorn"),
    h("nav", {}, Object.entries(pages).map(link)),
    h("a.health", { href: "#/actors" }, session ? session.status.actors.map(dot) : dot({ name: "offline", state: "failed" })),
    h("div.me", {},
      h("span", { title: groups ? `In ${groups}` : null }, session && [h("b", {}, session.me.user), " ", h("span.chip", {}, session.me.role)]),
      h("button", { onclick: signOut }, "Sign out")),
  ];
}

export function signInForm(problem, signIn) {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.token.value);
  };
  return h("form.card.sign-in", { onsubmit },
    h("h1.brand", {}, logo(), "Raykorn"),
    h("p.muted", {}, "Paste what ", h("code", {}, "raykorn token"), " prints, or open the link from ", h("code", {}, "raykorn console"), "."),
    h("input", { type: "password", name: "token", "aria-label": "Token", placeholder: "Token", autocomplete: "current-password", required: true }),
    problem && h("p.problem", { role: "alert" }, problem),
    h("button.primary", {}, "Sign in"));
}
