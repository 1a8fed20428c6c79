// Requests to the API. The token is kept in this tab's session storage. A sign-in link carries it
// in the URL's fragment, which browsers do not send to servers.

const TIMEOUT_MS = 10_000; // longer than the API waits for a hung core

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const signIn = (token) => sessionStorage.setItem("token", token.replace(/[^!-~]/g, ""));
export const signOut = () => sessionStorage.removeItem("token");
export const hasToken = () => Boolean(sessionStorage.getItem("token"));

export async function request(path, query = {}, method = "GET") {
  const parameters = Object.entries(query).filter(([, value]) => value || value === 0);
  const response = await fetch(`v1/${path}?${new URLSearchParams(parameters)}`, {
    method,
    signal: AbortSignal.timeout(TIMEOUT_MS),
    headers: { Authorization: `Bearer ${sessionStorage.getItem("token")}` },
  });
  if (!response.ok) throw new ApiError(response.status, (await response.json()).error);
  return response;
}

export const get = async (path, query) => (await request(path, query)).json();
