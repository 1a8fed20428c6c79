// Requests to the API. The token is kept in local storage, so that a new tab is signed in too. A
// sign-in link carries it in the URL's fragment, which browsers do not send to servers.

const TIMEOUT_MS = 10_000; // longer than the API waits for a hung core

// Its status is zero if no answer came.
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A wrong token is refused, so that it cannot replace the one that other tabs use.
export async function signIn(text) {
  const token = text.replace(/[^!-~]/g, "");
  await request("whoami", {}, undefined, token).catch((error) => {
    if (error.status === 401) throw error;
  });
  localStorage.setItem("token", token);
}

export const signOut = () => localStorage.removeItem("token");
export const hasToken = () => Boolean(localStorage.getItem("token"));

// Resolves to the reply's headers and its body, as bytes. A request with a body is a POST.
export async function request(path, query = {}, body = undefined, token = localStorage.getItem("token")) {
  const parameters = Object.entries(query).filter(([, value]) => value || value === 0);
  let response, bytes;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(parameters)}`, {
      method: body ? "POST" : "GET",
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
      headers: { Authorization: `Bearer ${token}` },
    });
    bytes = await response.arrayBuffer();
  } catch (error) {
    const timedOut = ["TimeoutError", "AbortError"].includes(error.name);
    throw new ApiError(0, `The scheduler ${timedOut ? "did not answer in time" : "cannot be reached"}.`);
  }
  if (response.ok) return { headers: response.headers, bytes };
  const isOurs = response.headers.get("Content-Type") === "application/json"; // or a proxy has answered
  throw new ApiError(response.status, isOurs ? parse(bytes).error : `The answer was ${response.status} ${response.statusText}.`);
}

const parse = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

export const get = async (path, query) => parse((await request(path, query)).bytes);
export const post = async (path, body = {}) => parse((await request(path, {}, body)).bytes);

export async function getPage(path, query) {
  const { headers, bytes } = await request(path, query);
  return { items: parse(bytes), total: Number(headers.get("Total-Count")) };
}
