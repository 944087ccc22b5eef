// The clips and their controls: pause, frame, speed and camera. Nothing here changes a label.

import { Clips } from "./clips.js";
import { $, element, pairOf, recall, remember, setText } from "./dom.js";
import { Player } from "./player.js";

const SPEEDS = ["0.1", "0.25", "0.5", "1", "2"];

export class Viewer {
  failed = false;
  #clips = new Clips();
  #player = new Player([...document.querySelectorAll(".screen")], () => this.#showPlace());
  #onChange;
  #state = null;
  #view = recall("view");
  #turn = 0;

  // `onChange` is called when clips leave the screen, and when others, or a failure, take their place.
  constructor(onChange) {
    this.#onChange = onChange;
    $("retry").onclick = () => this.#load();
    $("pause").onclick = () => this.togglePause();
    $("frame-back").onclick = () => this.step(-1);
    $("frame-on").onclick = () => this.step(1);
    $("timeline").oninput = () => this.#player.pauseAt($("timeline").valueAsNumber);
    const speed = SPEEDS.includes(recall("speed")) ? recall("speed") : "1";
    this.#player.speed = Number(speed);
    offer("speed", SPEEDS, speed, (value) => `${value}×`, (value) => (this.#player.speed = Number(value)));
  }

  get showing() {
    return this.#player.showing;
  }

  show(state) {
    this.#state = state;
    if (!state.views.includes(this.#view)) this.#view = state.views[0] ?? null;
    offer("view", state.views, this.#view, String, (view) => {
      this.#view = view;
      this.#load();
    });
    $("viewer").hidden = !state.question;
    this.#player.resume();
    this.#load();
  }

  togglePause() {
    if (this.#player.paused) this.#player.resume();
    else this.step(0);
  }

  step(frames) {
    this.#player.pauseAt(this.#player.frame + frames);
  }

  async #load() {
    const turn = ++this.#turn;
    const { question, next, mode } = this.#state;
    const sides = mode === "grades" ? ["left"] : ["left", "right"];
    this.#player.clear();
    this.#clips.keepOnly(pairOf(question), next);
    this.#report("Drawing the clips…");
    if (!question) return;
    try {
      const clips = await this.#clips.get(pairOf(question), this.#view, sides);
      if (turn !== this.#turn) return;
      this.#player.show(clips);
      this.#report("");
      if (next) this.#clips.get(next, this.#view, sides);
    } catch (error) {
      if (turn === this.#turn) this.#report(error.message, true);
    }
  }

  #report(text, failed = false) {
    this.failed = failed;
    $("waiting-text").textContent = text;
    $("waiting").hidden = !text;
    $("retry").hidden = !failed;
    this.#onChange();
  }

  #showPlace() {
    const { frame, frames, paused } = this.#player;
    const last = Math.max(frames - 1, 0);
    if (Number($("timeline").max) !== last) $("timeline").max = last;
    if ($("timeline").valueAsNumber !== frame) $("timeline").value = frame;
    setText($("frame"), frames ? `${frame} / ${last}` : "");
    setText($("pause-text"), paused ? "Play" : "Pause");
  }
}

// A row of buttons of which one is pressed. The choice is kept over a reload.
function offer(id, values, chosen, caption, choose) {
  const buttons = values.map((value) => {
    const button = element("button", { textContent: caption(value) });
    button.setAttribute("aria-pressed", value === chosen);
    button.onclick = () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      remember(id, value);
      choose(value);
    };
    return button;
  });
  $(id).replaceChildren(...buttons);
  $(id).hidden = values.length < 2;
}
