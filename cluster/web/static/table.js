// Tables that sort and page. Their order and position are in the URL, so Back and links keep them.
//
// A column is { title, cell, sort }. `cell` makes an item's content. `sort` is the name by which
// the API sorts or, for a table that has all its items, a function that gives an item's key.

import { h } from "./dom.js";
import { number } from "./format.js";
import { count } from "./route.js";

const collator = new Intl.Collator("en", { numeric: true });

// Where a table stands. `prefix` tells its parameters from those of the page's other tables, and a
// minus before the name of the order reverses it.
export function paging(route, prefix, limit, usualOrder = "") {
  const order = route.query[`${prefix}sort`] ?? usualOrder;
  return {
    sort: order.replace(/^-/, ""), descending: order.startsWith("-"), offset: count(route.query[`${prefix}from`]), limit,
    prefix,
    linkTo: (changes) => route.with(Object.fromEntries(Object.entries(changes).map(([key, value]) => [prefix + key, value]))),
  };
}

export const queryOf = ({ sort, descending, offset, limit }) => ({ sort, descending, offset, limit });

// For one page of items, which the API has sorted.
export function table(view, columns, items, total) {
  const head = h("thead", {}, h("tr", {}, columns.map((column) => heading(view, column))));
  const row = (item) => h("tr", {}, columns.map(({ title, cell }) => h("td", { "data-label": title }, cell(item))));
  return [h("div.scroll", {}, h("table", {}, head, h("tbody", {}, items.map(row)))), pager(view, total)];
}

// For all the items.
export function wholeTable(view, columns, items) {
  return table(view, columns, sorted(view, columns, items).slice(view.offset, view.offset + view.limit), items.length);
}

export function sorted({ sort, descending }, columns, items) {
  const key = columns.find((column) => column.sort && nameOf(column) === sort)?.sort;
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
  const ascending = key ? items.toSorted((a, b) => compare(key(a), key(b))) : items;
  return key && descending ? ascending.toReversed() : ascending;
}

export function pager({ offset, limit, prefix, linkTo }, total) {
  if (total <= limit && !offset) return null;
  const step = (label, to, isPossible) =>
    h("a.button", { href: isPossible && linkTo({ from: to || "" }), "data-show": "", "data-focus": prefix + label }, label);
  const range = offset < total ? `${number(offset + 1)} to ${number(Math.min(offset + limit, total))}` : "None";
  const previous = Math.max(Math.min(offset, total) - limit, 0);
  return h("div.pager", {}, h("span", {}, `${range} of ${number(total)}`),
    step("Previous", previous, offset > 0), step("Next", offset + limit, offset + limit < total));
}

const nameOf = ({ title, sort }) => (typeof sort === "string" ? sort : title.toLowerCase());

function heading({ sort, descending, prefix, linkTo }, column) {
  if (!column.sort) return h("th", {}, column.title);
  const name = nameOf(column), isSorted = name === sort;
  const href = linkTo({ sort: isSorted && !descending ? `-${name}` : name, from: "" });
  return h("th", { "aria-sort": isSorted && (descending ? "descending" : "ascending") },
    h("a", { href, "data-focus": `${prefix}sort ${name}` }, column.title));
}
