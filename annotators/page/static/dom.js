// What every part of the page uses. Whatever a person, a model or a dataset wrote is set as text, never as HTML.

export const $ = (id) => document.getElementById(id);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function say(text, isError = false) {
  $("message").textContent = text;
  $("message").classList.toggle("error", isError);
}

// What this tab keeps, also over a reload where the browser allows it.
const kept = new Map();

export function remember(key, value) {
  kept.set(key, value);
  try {
    sessionStorage.setItem(key, value);
  } catch {}
}

export function recall(key) {
  try {
    return kept.get(key) ?? sessionStorage.getItem(key);
  } catch {
    return null;
  }
}
