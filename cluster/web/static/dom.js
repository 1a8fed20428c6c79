// Builds and updates elements. A string only ever becomes a text node, never markup.

const SVG = new Set(["svg", "g", "path", "line", "text"]);
const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit"];

// h("a.id", { href }, "text") makes <a class="id" href=...>text</a>. Empty children are left out.
export function h(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(properties)) {
    if (HANDLERS.includes(key)) element[key] = value;
    else if (key === "style") element.style.cssText = value;
    else if (value !== false && value != null) element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Changes only what differs, so that focus, selection and scrolling survive a refresh.
export function patch(parent, children) {
  children = children.flat(Infinity).filter(Boolean);
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old.nodeType !== Node.TEXT_NODE) update(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
}

function update(old, fresh) {
  const scrolledToEnd = old.matches("[data-follows]") && old.scrollTop + old.clientHeight >= old.scrollHeight - 4;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) old[handler] = fresh[handler];
  const value = fresh.value;
  patch(old, [...fresh.childNodes]);
  if (old.matches("input, select") && old !== document.activeElement) old.value = value;
  if (scrolledToEnd && old.matches("[data-follows]")) old.scrollTop = old.scrollHeight;
}
