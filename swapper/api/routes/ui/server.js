// Every address is relative, so the page works under a reverse proxy's prefix.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const address = (...segments) => `../${segments.map(encodeURIComponent).join("/")}`;

export const useKey = (key) => sessionStorage.setItem("swapper-key", key);

export async function ask(path, { method = "GET", body, signal } = {}) {
  // X-Requested-With keeps the browser's own password dialog away.
  const headers = { "x-requested-with": "swapper" };
  const key = sessionStorage.getItem("swapper-key");
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error?.message ?? `The server answered ${response.status}.`);
}

export async function* text(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
}

// EventSource can't send a key, so events are read by hand.
export async function* events(response) {
  let unfinished = "";
  for await (const chunk of text(response)) {
    const lines = (unfinished + chunk).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
