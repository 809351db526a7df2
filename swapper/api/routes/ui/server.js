// Every address is relative, so the page works under a reverse proxy's prefix.
// A browser has six connections to a server for all its tabs, so only a chat's reply holds one.

const PATIENCE = 3, PATIENCE_WITH_ACTIONS = 1.5; // seconds

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const address = (...segments) => `../${segments.map(encodeURIComponent).join("/")}`;

export const hasKey = () => sessionStorage.getItem("swapper-key") !== null;
export const useKey = (key) => sessionStorage.setItem("swapper-key", key);
export const forgetKey = () => sessionStorage.removeItem("swapper-key");

export async function ask(path, { method = "GET", body, signal = AbortSignal.timeout(PATIENCE * 1000) } = {}) {
  // X-Requested-With keeps the browser's own password dialog away.
  const headers = { "x-requested-with": "swapper" };
  const key = sessionStorage.getItem("swapper-key");
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { method, headers, signal, cache: "no-store", body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error?.message ?? `The server answered ${response.status}.`);
}

export const read = async (path) => (await ask(path)).json();

// The server goes on with a slow action, such as a load, and the status shows how it ends.
export async function act(method, path, body) {
  try {
    await ask(path, { method, body, signal: AbortSignal.timeout(PATIENCE_WITH_ACTIONS * 1000) });
  } catch (error) {
    if (error.name !== "TimeoutError") throw error;
  }
}

export const NO_ANSWER = "swapper does not answer. Check that it is running.";
export const explain = (error) => (error instanceof TypeError || error.name === "TimeoutError" ? NO_ANSWER : error.message);

// EventSource can't send a key, so events are read by hand.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}
