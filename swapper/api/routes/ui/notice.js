import { byId } from "./dom.js";

export function tell(message) {
  byId("notice-text").textContent = message;
  byId("notice").hidden = !message;
}

byId("notice-close").addEventListener("click", () => tell(""));
document.addEventListener("keydown", ({ key }) => key === "Escape" && tell(""));
