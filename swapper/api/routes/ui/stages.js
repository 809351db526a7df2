// What became of a request, in words.

import { count, duration, joined, plural } from "./format.js";

const SLIGHT = 0.05; // of a request's time

export const STAGES = ["queue", "load", "restore", "prompt", "generation"];
export const STOPPED = { cancelled: "Cancelled", client_left: "Stopped by its client" };
export const CACHE_USES = {
  slot: "Still loaded",
  restored: "Restored from a saved copy",
  seeded: "Reused another chat's opening",
  miss: "Read from the start",
};

export const hasFailed = ({ error }) => Boolean(error) && !STOPPED[error];
export const failure = ({ error, error_message: message }) => STOPPED[error] ?? joined(`Failed (${error})`, message);

// The stages that mattered, the longest first.
export function whereTimeWent({ seconds, waited_for: waitedFor, tokens_evaluated: evaluated, tokens_generated: generated }) {
  const doing = {
    queue: waitedFor ? `waiting for ${waitedFor}` : "waiting",
    load: "loading the model",
    restore: "saving and restoring caches",
    prompt: evaluated ? `reading ${plural(evaluated, "token")}` : "reading the prompt",
    generation: generated ? `writing ${plural(generated, "token")}` : "writing the reply",
  };
  const long = STAGES.filter((stage) => seconds[stage] > seconds.total * SLIGHT).sort((a, b) => seconds[b] - seconds[a]);
  return long.map((stage) => `${duration(seconds[stage])} ${doing[stage]}`).join(", ");
}

export const helpAhead = ({ tokens_ahead: tokens, seconds_loaded_ahead: seconds }) => joined(
  tokens && `${count(tokens)} of its tokens had been evaluated ahead`,
  seconds && `a load ahead spared it ${duration(seconds)}`);
