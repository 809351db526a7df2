// Signing out: of this tab, of the other tabs, and of the browser's own password prompt.
// The server's part, with the reasons, is in guards/sign_out.py.

import { forgetKey } from "./server.js";

const tabs = new BroadcastChannel("swapper-sign-out");

// Loading the page again is what makes sure that nothing of the last key stays on it.
export function leave() {
  forgetKey();
  location.reload();
}

export function signOut() {
  for (const name of document.cookie.match(/\bswapper_password_\w+/g) ?? []) {
    document.cookie = `${name}=signed-out; path=/; samesite=lax`;
  }
  tabs.postMessage("");
  leave();
}

tabs.onmessage = leave;
