// The box for a reason. What is in it belongs to one pair, and comes back with that pair after a reload or an undo.

import { $, element, recall, remember, say } from "./dom.js";

export const box = $("reason");
let state = null;
let shownWith = "";

// `sent` is the text that went with the answer just saved. Whatever was typed after it belongs to the next pair.
export function showReason(next, sent = null) {
  const typedSince = sent !== null && box.value.startsWith(sent) ? box.value.slice(sent.length) : "";
  if (sent !== null) remember(key(), null);
  state = next;
  shownWith = state.question ? (recall(key()) ?? state.draft ?? "") : "";
  box.value = shownWith + typedSince;
  const explaining = state.mode === "reasons";
  box.placeholder = explaining ? "Type why, and press Enter." : "Optional. Type why, press Enter, and then choose.";
  $("reason-row").hidden = $("earlier").hidden = !state.question;
  // On a phone, the keyboard that comes with the focus would cover the clips.
  if (typedSince || (explaining && !matchMedia("(pointer: coarse)").matches)) box.focus({ preventScroll: true });
  else document.activeElement?.blur();
  $("all-reasons").replaceChildren(...state.reasons.map((value) => element("option", { value })));
  $("earlier").replaceChildren(
    ...state.reasons.slice(0, 9).map((text, index) => {
      const button = element("button", { title: text, onclick: () => fill(text) });
      button.append(element("kbd", { textContent: index + 1 }), " ", text);
      return button;
    }),
  );
}

export const edited = () => box.value !== shownWith;

// A number alone stands for the earlier reason that has it.
export function expandNumber() {
  const text = /^[1-9]$/.test(box.value.trim()) && state.reasons[box.value - 1];
  if (text) fill(text);
}

const key = () => `reason ${state.question.token}`;

function fill(text) {
  box.value = text;
  remember(key(), text);
}

box.addEventListener("input", () => {
  remember(key(), box.value);
  const excess = [...box.value.trim()].length - state.max_reason_length;
  say(excess > 0 ? `A reason holds ${state.max_reason_length} characters. Take out ${excess}.` : "", excess > 0);
});
