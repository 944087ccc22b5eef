// What every part of the page uses. Whatever a person, a model or a dataset wrote is set as text, never as HTML.

export const $ = (id) => document.getElementById(id);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

// A token names a pair, and after a dash any further question about it.
export const pairOf = (question) => question?.token.split("-")[0] ?? null;

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function say(text, isError = false) {
  $("message").textContent = text;
  $("message").classList.toggle("error", isError);
}

// What this tab keeps, also over a reload or a crash where the browser allows it. A value of null is forgotten.
const kept = new Map();

export function remember(key, value) {
  kept.set(key, value);
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, value);
  } catch {}
}

export function recall(key) {
  try {
    return kept.get(key) ?? localStorage.getItem(key);
  } catch {
    return null;
  }
}
