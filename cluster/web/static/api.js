// The token stays in this tab. A link brings it in its fragment, which no server sees.

const PATIENCE = 10_000; // longer than the API waits for a core that hangs

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const signIn = (token) => sessionStorage.setItem("token", token.replace(/[^!-~]/g, ""));
export const signOut = () => sessionStorage.removeItem("token");
export const hasToken = () => Boolean(sessionStorage.getItem("token"));

export async function request(path, query = {}, method = "GET") {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
    method,
    signal: AbortSignal.timeout(PATIENCE),
    headers: { Authorization: `Bearer ${sessionStorage.getItem("token")}` },
  });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  return response;
}

export const get = async (path, query) => (await request(path, query)).json();
