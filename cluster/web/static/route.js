// The URL's fragment, such as #/jobs/job-7?task=2, as a page, an id and a query.

export const linkTo = (page, id) => `#/${page}/${encodeURIComponent(id)}`;

export function currentRoute() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const [, page = "", ...rest] = path.split("/");
  return {
    path, page,
    id: decode(rest.join("/")),
    query: Object.fromEntries(new URLSearchParams(search)),
    // The link to this page with some parameters changed. An empty value removes one.
    with(changes) {
      const kept = Object.entries({ ...currentRoute().query, ...changes }).filter(([, value]) => value !== "");
      return `#${path || "/"}${kept.length ? "?" : ""}${new URLSearchParams(kept)}`;
    },
  };
}

// A whole number from the query. Anything else counts as zero.
export const count = (text) => (/^\d{1,15}$/.test(text) ? Number(text) : 0);

// A word from the query, or else the first of those that it may be.
export const oneOf = (words, word) => (words.includes(word) ? word : words[0]);

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // someone has typed a lone %
  }
}
