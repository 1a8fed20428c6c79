// The scroll position and the keyboard's focus. The browser cannot keep these for us, because a
// page's content arrives only after the navigation.
//
// A new page starts at its top. A link with `data-show` goes to the top of the card with that id,
// or of its own card. Any other change of the query stays in place. Back and Forward return to
// where the reader was.

const main = document.querySelector("main");
const FOCUSABLE = "a[href], button, input, select, [tabindex]";

const positions = new Map(); // by the id of each history entry that has been left
let entry; // the id of the one that is on screen
let clickedCard; // the id of the card that the last link asked for
let pending; // what to do once the next page has been drawn

history.scrollRestoration = "manual";
enter();

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href][data-show]");
  clickedCard = link && (link.dataset.show || link.closest(".card").id);
  if (link?.href === location.href) show(document.getElementById(clickedCard) ?? main); // no navigation follows
}, { capture: true });

// Call this when the URL has changed, while the old page is still on screen.
export function leave(isNewPage) {
  if (!pending) positions.set(entry, { top: scrollY, focus: describeFocus() });
  const before = positions.get(enter()), card = clickedCard;
  clickedCard = null;
  if (before) pending = () => returnTo(before);
  else if (isNewPage) pending = () => show(main);
  else if (card) pending = () => show(document.getElementById(card) ?? main);
}

// Rows move as a table is redrawn, and the focus must stay on its link rather than in its place.
export function redraw(change) {
  const focus = describeFocus();
  change();
  if (pending) pending();
  else if (focus && describeFocus()?.name !== focus.name) moveFocus(focus);
  pending = null;
}

function enter() {
  if (!history.state) history.replaceState(Math.random(), "");
  return (entry = history.state);
}

function show(element) {
  const isFirst = element === main || element === main.querySelector(".page > .card");
  scrollTo(0, isFirst ? 0 : scrollY + element.getBoundingClientRect().top - 12);
  element.focus({ preventScroll: true });
}

function returnTo({ top, focus }) {
  if (focus) moveFocus(focus);
  scrollTo(0, top);
}

// A link that sorts, for one, keeps its `data-focus` while its address changes.
const nameOf = (element) =>
  element.dataset.focus ?? element.getAttribute("href") ?? (element.name || element.id || element.closest("button")?.textContent || element.tagName);
const named = (name) => [...document.querySelectorAll(FOCUSABLE)].filter((element) => nameOf(element) === name);

function describeFocus() {
  const element = document.activeElement;
  return element?.matches(FOCUSABLE) ? { name: nameOf(element), index: named(nameOf(element)).indexOf(element) } : null;
}

function moveFocus({ name, index }) {
  const found = named(name);
  (found[index] ?? found[0] ?? main).focus({ preventScroll: true });
}
