// Every address is relative, so the page works under a reverse proxy's prefix.
// A browser has six connections to a server for all its tabs, so only a chat's reply holds one.

const PATIENCE = 3; // seconds of silence

export class Refusal extends Error {
  constructor(status, { code, message }) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export const address = (...segments) => `../${segments.map(encodeURIComponent).join("/")}`;
export const withQuery = (path, fields) => `${path}?${new URLSearchParams(fields)}`;

export const hasKey = () => sessionStorage.getItem("swapper-key") !== null;
export const useKey = (key) => sessionStorage.setItem("swapper-key", key);
export const forgetKey = () => sessionStorage.removeItem("swapper-key");

export async function ask(path, { method = "GET", body, headers: more, signal }) {
  // X-Requested-With keeps the browser's own password dialog away.
  const headers = { "x-requested-with": "swapper", ...more };
  const key = sessionStorage.getItem("swapper-key");
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { method, headers, signal, cache: "no-store", body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, { message: `The server answered ${response.status}.`, ...answer?.error });
}

async function* piecesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) yield piece.value;
}

// On a slow line a reply may take any time, so only silence counts against it.
export async function readText(path, patience = PATIENCE) {
  const silence = new AbortController();
  let timer;
  const waitAgain = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(new DOMException(NO_ANSWER, "TimeoutError")), patience * 1000);
  };
  waitAgain();
  try {
    const response = await ask(path, { signal: silence.signal });
    let text = "";
    for await (const piece of piecesOf(response)) {
      waitAgain();
      text += piece;
    }
    return { text, headers: response.headers };
  } catch (error) {
    throw silence.signal.reason ?? error;
  } finally {
    clearTimeout(timer);
  }
}

export const read = async (path, patience) => JSON.parse((await readText(path, patience)).text);

export const NO_ANSWER = "swapper does not answer. Check that it is running.";
export const explain = (error) => (error instanceof TypeError || error.name === "TimeoutError" ? NO_ANSWER : error.message);

// EventSource can't send a key, so events are read by hand.
export async function* events(response) {
  let unfinished = "";
  for await (const piece of piecesOf(response)) {
    const lines = (unfinished + piece).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}
