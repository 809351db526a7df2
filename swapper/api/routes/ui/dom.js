// Everything on the page is built here, and text only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    // The content security policy allows styles through the object model only.
    if (key === "style") Object.assign(element.style, value);
    else if (value !== undefined && value !== null) element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

// Changes what is there and keeps the rest, so that focus, scrolling and selections survive.
export function show(parent, ...wanted) {
  const nodes = wanted.flat().filter(Boolean);
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(nodes.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.childNodes].map((node) => [keyOf(node), node]));
  nodes.forEach((node, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(node) ? keyed.get(keyOf(node)) : here;
    if (!old || old.nodeName !== node.nodeName || keyOf(old) !== keyOf(node)) {
      parent.insertBefore(node, here);
      return;
    }
    if (old !== here) {
      const focused = document.activeElement;
      parent.insertBefore(old, here);
      if (old.contains(focused)) focused.focus({ preventScroll: true });
    }
    update(old, node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (name === "style") old.style.cssText = node.style.cssText;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  show(old, [...node.childNodes]);
}

const drawnFrom = new WeakMap();

// For a part that is large and seldom changes: it is drawn only when one of its sources is another.
export function whenChanged(element, sources, draw) {
  if (drawnFrom.get(element)?.every((source, at) => source === sources[at])) return;
  drawnFrom.set(element, sources);
  draw();
}

export const empty = (text) => h("p.empty", {}, text);

export const options = (entries) => entries.map(([value, label]) => h("option", { value, "data-key": value }, label));

// A bar that is shared among parts, each a colour's class and an amount.
export function stack(parts) {
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  return h("div.stack", {}, parts.map(([colour, amount]) => amount > 0 && h(`span.${colour}`, { style: { flex: `${amount / total} 0 0` } })));
}

// A button says what it does in data attributes. One that can't be used now says why when clicked.
export const button = (label, subject, method, path, { body, whyNot } = {}) =>
  h("button", {
    type: "button", "aria-label": `${label} ${subject}`, "aria-disabled": whyNot ? "true" : null, title: whyNot || null,
    "data-method": method, "data-path": path, "data-body": body && JSON.stringify(body),
  }, label);

export function keepingAtEnd(element, change) {
  const wasAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
  change();
  if (wasAtEnd) element.scrollTop = element.scrollHeight;
}
