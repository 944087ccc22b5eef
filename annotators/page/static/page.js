// Shows the server's state and sends answers back. Whatever a person or a dataset wrote is set as text, never as HTML.

import { showDetails } from "./details.js";
import { Player } from "./player.js";

const $ = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const player = new Player([...document.querySelectorAll("video")], $("timeline"));
const buttons = [...document.querySelectorAll("#actions button")];
const reason = $("reason");

const SAVED = { left: "A is better", right: "B is better", tie: "a tie", skip: "a skip", explain: "the reason" };
const UNREACHABLE = "The server does not answer, so that may not be saved. Start pref-gen label again, and repeat it.";

let state = null;
let busy = false; // A request is under way.
let watching = false; // The clips on screen are those of state.question.

function say(text, isError = false) {
  $("message").textContent = text;
  $("message").classList.toggle("error", isError);
}

async function request(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body ? post : {}).catch(() => {
    throw new Error(body ? UNREACHABLE : "The server does not answer. Start pref-gen label again.");
  });
  const content = await response.json().catch(() => ({}));
  if (response.ok) return content;
  throw Object.assign(new Error(content.error ?? `The server failed (${response.status}).`), {
    outOfDate: response.status === 409,
  });
}

async function go(path, body, acknowledgement = "") {
  busy = true;
  enable();
  try {
    show(await request(path, body), acknowledgement);
  } catch (error) {
    if (error.outOfDate) await request("api/state").then((fresh) => show(fresh, error.message, true), () => {});
    say(error.message, true);
  }
  busy = false;
  enable();
}

function show(next, note, isError = false) {
  state = next;
  const { mode, question, total } = state;
  const browsing = mode === "browse";
  for (const part of document.querySelectorAll("[data-modes]")) {
    part.hidden = !part.dataset.modes.split(" ").includes(mode);
  }
  const done = browsing ? state.index + 1 : state.done;
  $("who").textContent = `${browsing ? "Browsing" : "Labelling as"} ${state.name}`;
  $("count").textContent = browsing ? `Pair ${done} of ${total}` : `${done} of ${total} answered`;
  $("progress").value = done / total;
  $("prompt").textContent = question ? prompt(question) : "Every answer is saved. You can close this page.";
  $("instruction").textContent = question?.instruction ?? "All done";
  for (const side of ["left", "right"]) $(side).classList.toggle("preferred", question?.preferred === side);
  if (browsing) {
    showDetails(question);
    history.replaceState(null, "", `#${done}`);
  } else {
    showReasons();
  }
  $("clips").hidden = !question;
  watching = false;
  say(note || (question ? "Drawing the clips…" : ""), isError);
  if (!question) return player.clear();
  player.show(question.token, state.next).then(
    (playing) => {
      if (!playing) return;
      watching = true;
      if (!note) say("");
      enable();
    },
    (error) => state.question === question && say(error.message, true),
  );
}

function prompt(question) {
  if (state.mode === "browse") return `${question.split} · ${question.task} · ${question.token}`;
  if (state.mode === "labels") return "Which clip does this better?";
  return `Why is ${question.preferred === "left" ? "A" : "B"} better at this?`;
}

function showReasons() {
  reason.value = state.draft ?? "";
  reason.blur();
  reason.placeholder =
    state.mode === "labels" ? "Optional. Type why, press Enter, and then choose." : "Type why, and press Enter.";
  $("all-reasons").replaceChildren(...state.reasons.map((value) => element("option", { value })));
  $("earlier").replaceChildren(
    ...state.reasons.slice(0, 9).map((text, index) => {
      const button = element("button", { title: text, onclick: () => (reason.value = text) });
      button.append(element("kbd", { textContent: index + 1 }), " ", text);
      return button;
    }),
  );
  if (!state.question) $("reason-row").hidden = $("earlier").hidden = true;
}

function allowed(action) {
  if (busy || !state) return false;
  if (action === "undo") return Boolean(state.undo);
  if (action === "skip") return Boolean(state.question);
  if (action === "back") return state.index > 0;
  if (action === "forward") return state.index + 1 < state.total;
  return watching; // No judgment of clips that have not been shown.
}

function enable() {
  for (const button of buttons) button.disabled = !allowed(button.dataset.action);
}

function act(action) {
  if (!allowed(action)) return;
  if (action === "pause") player.togglePause();
  else if (action === "undo") go("api/undo", { token: state.undo }, "Undone.");
  else if (action === "back") go(`api/state?index=${state.index - 1}`);
  else if (action === "forward") go(`api/state?index=${state.index + 1}`);
  else go("api/answer", { token: state.question.token, choice: action, reason: reason.value }, `Saved: ${SAVED[action]}.`);
}

for (const button of buttons) button.onclick = () => act(button.dataset.action);

// A button that was clicked must not keep the focus, or Enter and Space would press it again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());

reason.addEventListener("input", () => {
  const excess = [...reason.value.trim()].length - state.max_reason_length;
  say(excess > 0 ? `A reason holds ${state.max_reason_length} characters. Take out ${excess}.` : "", excess > 0);
});

document.addEventListener("keydown", (event) => {
  if (!state || event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.isComposing) return;
  const key = event.key?.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target === reason) {
    if (key === "Enter" && state.mode === "reasons") act("explain");
    else if (key === "Enter" || key === "Escape") reason.blur();
    return;
  }
  if (key === "Enter" && event.target.closest("button")) return;
  const button = buttons.find((button) => !button.hidden && button.dataset.keys.split(" ").includes(key));
  if (button) act(button.dataset.action);
  else if (key === "r") reason.focus();
  else if (/^[1-9]$/.test(key)) $("earlier").children[key - 1]?.click();
  else return;
  event.preventDefault();
});

const load = () => go(`api/state?index=${(parseInt(location.hash.slice(1)) || 1) - 1}`);
window.addEventListener("hashchange", load);
load();
