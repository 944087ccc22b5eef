// The box for a reason. What is in it belongs to one pair, and comes back with that pair after a reload or an undo.

import { $, element, pairOf, recall, remember, say } from "./dom.js";

export const box = $("reason");
const PLACEHOLDERS = { reasons: "Type why, and press Enter.", why: "Type why or a number below, or nothing. Then press Enter." };
let state = null;
let owner = null; // The token of the pair that the text is about. With null, it is about whichever comes next.
let tooLong = false;

// The box changes hands as a request is sent, so the reply finds nothing to replace while someone is typing.
export function handBoxTo(token, draft = "") {
  const early = owner === null && token !== null ? box.value : "";
  owner = token;
  const text = (recall(key()) ?? draft) + early;
  const replaced = text !== box.value;
  if (replaced) box.value = text;
  if (early) keep();
  else if (replaced || !text) restFocus();
}

// An empty box takes the focus, since an input method needs it from the first key. A phone's keyboard would cover the clips.
export function restFocus() {
  document.activeElement?.blur();
  if (!box.value && !matchMedia("(pointer: coarse)").matches) box.focus({ preventScroll: true });
}

// The text stays, for whichever pair comes next.
export function carryBox() {
  forget(owner);
  owner = null;
}

export const forget = (pair) => remember(`reason ${pair}`, null);

// `onPick` is called when an earlier reason was clicked into an empty box.
export function showReason(next, onPick) {
  state = next;
  box.placeholder = PLACEHOLDERS[state.mode] ?? "Optional. Type why, press Enter, and then choose.";
  $("reason-label").textContent = state.mode === "grades" ? "Reason" : "It is better because…";
  $("reason-row").hidden = $("earlier").hidden = !state.question || state.mode === "aspects";
  handBoxTo(pairOf(state.question), state.question?.draft);
  $("all-reasons").replaceChildren(...state.reasons.map((value) => element("option", { value })));
  $("earlier").replaceChildren(
    ...state.groups.map(({ name, texts }) => {
      const group = element("fieldset", { className: "group" });
      const textContent = name.replaceAll("_", " ") || (state.groups.length > 1 ? "other" : "earlier reasons");
      group.append(element("legend", { textContent, dir: "auto" }), ...texts.map((text) => reasonButton(text, onPick)));
      return group;
    }),
  );
}

function reasonButton(text, onPick) {
  const button = element("button", { title: text });
  button.append(element("kbd", { textContent: state.reasons.indexOf(text) + 1 }), " ", element("bdi", { textContent: text }));
  button.onclick = (event) => {
    if (event.detail > 1) return; // The first click may have brought the next pair.
    const empty = !box.value;
    fill(text);
    if (empty) onPick(event);
  };
  return button;
}

export const edited = () => recall(key()) !== null;

// A number alone stands for the earlier reason that has it. An input method may give it in full width.
export function expandNumber() {
  const number = box.value.normalize("NFKC").trim();
  if (state.mode !== "grades" && /^\d+$/.test(number) && state.reasons[number - 1]) fill(state.reasons[number - 1]);
}

const key = () => `reason ${owner}`;

function keep() {
  if (owner !== null) remember(key(), box.value);
}

function fill(text) {
  box.value = text;
  keep();
}

export const askWhy = $("ask-why");
askWhy.checked = recall("ask why") === "true";
askWhy.onchange = () => {
  remember("ask why", String(askWhy.checked));
  restFocus();
};

box.addEventListener("input", () => {
  keep();
  const excess = [...box.value.trim()].length - state.max_reason_length;
  if (excess > 0) say(`A reason holds ${state.max_reason_length} characters. Take out ${excess}.`, true);
  else if (tooLong) say("");
  tooLong = excess > 0;
});
