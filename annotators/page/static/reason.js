// The box for a reason. What is in it belongs to one pair, and comes back with that pair after a reload or an undo.

import { $, element, recall, remember, say } from "./dom.js";

export const box = $("reason");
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

export function showReason(next) {
  state = next;
  const explaining = state.mode === "reasons";
  box.placeholder = explaining ? "Type why, and press Enter." : "Optional. Type why, press Enter, and then choose.";
  $("reason-row").hidden = $("earlier").hidden = !state.question;
  handBoxTo(state.question?.token ?? null, state.question?.draft);
  $("all-reasons").replaceChildren(...state.reasons.map((value) => element("option", { value })));
  $("earlier").replaceChildren(
    ...state.reasons.slice(0, 9).map((text, index) => {
      const button = element("button", { title: text, onclick: () => fill(text) });
      button.append(element("kbd", { textContent: index + 1 }), " ", element("bdi", { textContent: text }));
      return button;
    }),
  );
}

export const edited = () => recall(key()) !== null;

// A number alone stands for the earlier reason that has it. An input method may give it in full width.
export function expandNumber() {
  const number = box.value.normalize("NFKC").trim();
  if (state.mode !== "grades" && /^[1-9]$/.test(number) && state.reasons[number - 1]) fill(state.reasons[number - 1]);
}

const key = () => `reason ${owner}`;

function keep() {
  if (owner !== null) remember(key(), box.value);
}

function fill(text) {
  box.value = text;
  keep();
}

box.addEventListener("input", () => {
  keep();
  const excess = [...box.value.trim()].length - state.max_reason_length;
  if (excess > 0) say(`A reason holds ${state.max_reason_length} characters. Take out ${excess}.`, true);
  else if (tooLong) say("");
  tooLong = excess > 0;
});
