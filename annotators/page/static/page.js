// Shows the server's state and sends answers back. No key that types a character changes a label, but a grade's digit.

import { showAspects, showDetails, spaced } from "./details.js";
import { $, pairOf, say } from "./dom.js";
import { Guard, inViewport } from "./guard.js";
import { showLive } from "./live.js";
import { askWhy, box, carryBox, edited, expandNumber, forget, handBoxTo, restFocus, showReason } from "./reason.js";
import { Viewer } from "./viewer.js";

const SAVED = { left: "A is better", right: "B is better", tie: "a tie", skip: "a skip", explain: "the reason" };
const UNREACHABLE = "The server does not answer, so that may not be saved. Start its command again, and repeat this.";
const OUT_OF_DATE = 409;
const POLL_MS = 500;

let state = null;
let busy = false; // A request is under way.
let saved = ""; // What the last request did.
let missed = false; // An aspect's key was pressed during it.

const buttons = [...document.querySelectorAll("#actions button")];
const viewer = new Viewer(() => {
  answers.reset();
  enable();
});
const answers = new Guard(() => !busy && (viewer.showing || viewer.failed) && inViewport($("clips")), enable);
const undos = new Guard(() => !busy, enable);

async function request(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body ? post : {}).catch(() => {
    throw new Error(body ? UNREACHABLE : "The server does not answer. Start its command again.");
  });
  const content = await response.json().catch(() => null);
  if (response.ok && content) return content;
  const { status } = response;
  throw Object.assign(new Error(content?.error ?? `The server failed (${status}).`), { status });
}

async function go(path, body, acknowledgement = "") {
  busy = true;
  saved = "";
  missed = false;
  answers.reset();
  undos.reset();
  enable();
  try {
    const before = pairOf(state?.question);
    show(await request(path, body), Boolean(body?.choice));
    if (body?.choice && before !== pairOf(state.question)) forget(before);
    say((saved = acknowledgement));
    if (missed) tooSoon();
  } catch (error) {
    if (error.status === OUT_OF_DATE) await request("api/state").then(show, () => {});
    if (body) showReason(state, picked);
    say(error.message, true);
  }
  busy = false;
  enable();
}

// With `further`, an answer was just saved. If its pair stays, the clips play on, and the next key counts at once.
function show(next, further = false) {
  const samePair = further && viewer.showing && pairOf(next.question) === pairOf(state.question);
  state = next;
  const { mode, question, total } = state;
  const browsing = mode === "browse";
  for (const part of document.querySelectorAll("[data-modes]")) {
    part.hidden = !part.dataset.modes.split(" ").includes(mode);
  }
  document.body.dataset.mode = mode;
  const done = browsing ? state.index + 1 : state.done;
  $("who").textContent = `${browsing ? "Browsing" : "Labelling as"} ${state.name}`;
  $("count").textContent = browsing ? `Pair ${done} of ${total}` : `${done} of ${total} answered`;
  $("progress").value = done / total;
  const [title, advice] = ending();
  $("prompt").textContent = question ? prompt(question) : advice;
  $("instruction").textContent = question?.instruction ?? title;
  for (const side of ["left", "right"]) $(side).classList.toggle("preferred", question?.preferred === side);
  if (browsing) {
    showDetails(state);
    history.replaceState(null, "", `#${done}`);
  } else {
    showReason(state, picked);
    showAspects(question);
    for (const words of document.querySelectorAll(".wins")) words.textContent = question?.aspect ? "fits better" : "is better";
  }
  if (samePair) answers.waive();
  else viewer.show(state);
  showLive(state, false);
  if (question && !browsing && !inViewport($("clips"))) $("clips").scrollIntoView({ block: "nearest" });
}

const picked = (event) => state.mode === "why" && act("explain", event);

const running = () => Boolean(state?.live) && !state.stopped && state.done < state.total;

function ending() {
  if (running()) return ["Training…", "Every answer is saved. The next pairs will show here."];
  const run = state.live ? " The terminal says where the policy is." : "";
  return [state.stopped ? "Stopped" : "All done", `Every answer is saved.${run} You can close this page.`];
}

// A live run's news, and its next round once the pairs have run out. It waits for a run that is being restarted.
async function poll() {
  const asked = state;
  const next = running() && !busy && (await request("api/state").catch(() => null));
  if (next && state === asked && !busy) {
    if (!state.question && next.question) show(next);
    showLive(next, viewer.showing || !state.question);
  }
  setTimeout(poll, POLL_MS);
}

function prompt(question) {
  if (state.mode === "browse") return [question.split, question.task, question.aspect, question.token].filter(Boolean).join(" · ");
  if (state.mode === "aspects") return `Which clip is better described by “${spaced(question.aspect)}”?`;
  if (state.mode === "grades") return "How well does this episode do the task?";
  if (state.mode === "labels") return "Which clip does this better?";
  return `Why is ${question.preferred === "left" ? "A" : "B"} better at this?`;
}

function allowed(action) {
  if (busy || !state) return false;
  if (action === "back") return state.index > 0;
  if (action === "forward") return state.index + 1 < state.total;
  if (action === "undo") return Boolean(state.undo) && undos.seen();
  // A pair whose clips have failed can be skipped, and nothing else.
  return answers.seen() && (viewer.showing || action === "skip" || state.mode === "why");
}

function enable() {
  for (const button of buttons) button.disabled = !allowed(button.dataset.action);
}

function describe(action) {
  const { aspect } = state.question;
  if (aspect) return `${SAVED[action].replace(" is better", "")} for “${spaced(aspect)}”`;
  return action === "explain" && !box.value.trim() ? "the choice, with no reason" : (SAVED[action] ?? `grade ${action}`);
}

function act(action, event) {
  if (action === "back" || action === "forward") {
    if (allowed(action)) go(`api/state?index=${state.index + (action === "back" ? -1 : 1)}`);
  } else if (action === "undo") {
    if (!undos.admits(event) || !allowed(action)) return;
    go("api/undo", { token: state.undo }, "Undone.");
    if (state.mode === "why") carryBox();
    else handBoxTo(null);
  } else if (answers.admits(event) && allowed(action)) {
    expandNumber();
    const answer = { token: state.question.token, choice: action, reason: box.value, ask_why: askWhy.checked };
    go("api/answer", answer, `Saved: ${describe(action)}.`);
    const stays = askWhy.checked && state.mode === "labels" && ["left", "right"].includes(action) && !box.value.trim();
    if (!stays) handBoxTo(state.next ?? "no pair");
  } else if (state.question && !event.repeat) {
    if (busy) missed = state.mode === "aspects";
    else tooSoon();
  }
}

function tooSoon() {
  if (state.mode === "aspects") answers.reset(); // Or the rest of a burst of keys would land on the wrong aspects.
  enable();
  if ($("message").classList.contains("error")) return;
  say(`${saved ? `${saved} Another` : "That"} press came too soon, and did not count.`);
}

for (const button of buttons) button.onclick = (event) => act(button.dataset.action, event);

$("stop").onclick = () => busy || go("api/stop", {});

// A button that was clicked must not keep the focus, or Enter and Space would press it again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button") && restFocus());

document.addEventListener("keydown", (event) => {
  if (!state || !event.key) return;
  if (event.target === box && (event.isComposing || event.keyCode === 229)) return; // An input method has the key.
  if (event.key === "PageUp" || event.key === "PageDown") {
    if (event.ctrlKey || event.metaKey) return;
    viewer.step(event.key === "PageUp" ? -1 : 1);
    event.preventDefault();
  } else if (isGrade(event)) {
    act(event.key, event);
    event.preventDefault();
  } else if (event.target === box && (box.value || types(event))) {
    keyInText(event);
  } else if (types(event)) {
    if (state.mode === "aspects") return;
    document.activeElement?.blur();
    box.focus({ preventScroll: true });
  } else {
    command(event);
  }
});

// The letter of a shortcut. On a keyboard with another alphabet, it is the Latin one on the same key.
const letter = ({ key, code }) => (/^[ -~]+$/.test(key) ? key : code.replace("Key", "")).toLowerCase();

// Within a reason, a digit is text.
function isGrade({ key, target, ctrlKey, metaKey, altKey }) {
  return state.mode === "grades" && /^[1-5]$/.test(key) && !(ctrlKey || metaKey || altKey || (target === box && box.value));
}

function types(event) {
  const shortcut = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  if (shortcut) return letter(event) === "v";
  // One key may give several characters, as in Arabic and Hindi. Those that give none have names.
  return !/^( |[A-Z][A-Za-z\d]+)$/.test(event.key) || ["Dead", "Process", "Backspace"].includes(event.key);
}

function keyInText(event) {
  if (event.key === "Enter") expandNumber();
  if (event.key === "Enter" && ["reasons", "why"].includes(state.mode)) act("explain", event);
  else if (event.key === "Enter" || event.key === "Escape") box.blur();
}

function command(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey) {
    // After typing, this shortcut is meant for the text.
    if (letter(event) !== "z" || event.shiftKey || state.mode === "browse" || edited()) return;
    act("undo", event);
  } else if (event.altKey || event.shiftKey) {
    return;
  } else if (key === "Escape" || (key === "Enter" && target === $("timeline"))) {
    target.blur();
  } else if (target.closest("button, #ask-why") && (key === "Enter" || key === " ")) {
    if (!event.repeat) return; // It presses the button that has the focus, once.
  } else if (key === " ") {
    if (!event.repeat) viewer.togglePause();
  } else {
    const button = buttons.find((button) => !button.hidden && button.dataset.key === key);
    if (!button || target.closest("#timeline, h1")) return; // These use the arrows themselves.
    act(button.dataset.action, event);
  }
  event.preventDefault();
}

const load = () => go(`api/state?index=${(parseInt(location.hash.slice(1)) || 1) - 1}`);
window.addEventListener("hashchange", load);
load();
poll();
