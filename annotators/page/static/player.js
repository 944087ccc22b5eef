// One clip, or two that start together, stay in step, and loop after a short rest on their last frame.

const REST_MS = 500;
const DRIFT_SECONDS = 0.1;

export class Player {
  #screens;
  #clips = [];
  #speed = 1;
  #restingSince = null;
  #pausedAt = null; // A frame of the longer clip.

  // `onTick` is called for each picture that the browser draws.
  constructor(screens, onTick) {
    this.#screens = screens;
    const tick = (now) => {
      if (this.showing && !this.paused) this.#keepInStep(now);
      onTick();
      requestAnimationFrame(tick);
    };
    requestAnimationFrame(tick);
  }

  get showing() {
    return this.#clips.length > 0;
  }

  get paused() {
    return this.#pausedAt !== null;
  }

  get frames() {
    return this.showing ? this.#longer.frames : 0;
  }

  get frame() {
    if (!this.showing || this.paused) return this.#pausedAt ?? 0;
    const { video, frames } = this.#longer;
    return Math.min(Math.floor((video.currentTime / video.duration) * frames), frames - 1);
  }

  set speed(speed) {
    this.#speed = speed;
    for (const { video } of this.#clips) video.playbackRate = speed;
  }

  // A pause, and its frame, outlast a change of clips.
  show(clips) {
    this.#clips = clips;
    this.speed = this.#speed;
    clips.forEach(({ video }, side) => this.#screens[side].replaceChildren(video));
    if (this.paused) this.pauseAt(this.#pausedAt);
    else this.#restart();
  }

  clear() {
    for (const { video } of this.#clips) video.pause();
    for (const screen of this.#screens) screen.replaceChildren();
    this.#clips = [];
  }

  resume() {
    this.#pausedAt = null;
  }

  pauseAt(frame) {
    if (!this.showing) return;
    this.#pausedAt = Math.min(Math.max(frame, 0), this.frames - 1);
    // The middle of the frame, so that rounding cannot show its neighbour.
    const time = ((this.#pausedAt + 0.5) / this.frames) * this.#longer.video.duration;
    for (const { video, frames } of this.#clips) {
      video.pause();
      video.currentTime = Math.min(time, video.duration * (1 - 0.5 / frames));
    }
  }

  get #longer() {
    const [left, right = left] = this.#clips;
    return right.video.duration > left.video.duration ? right : left;
  }

  #restart() {
    this.#restingSince = null;
    for (const { video } of this.#clips) {
      if (video.currentTime) video.currentTime = 0;
      video.play().catch(() => {});
    }
  }

  #keepInStep(now) {
    const [left, right = left] = this.#clips.map(({ video }) => video);
    if (left.ended && right.ended) {
      this.#restingSince ??= now;
      if (now - this.#restingSince > REST_MS) this.#restart();
      return;
    }
    this.#restingSince = null;
    // The clip that is ahead waits for the other. Seeking would stall it and start the drift again.
    for (const [video, other] of [[left, right], [right, left]]) {
      const lead = other.ended ? 0 : video.currentTime - other.currentTime;
      if (lead > DRIFT_SECONDS * this.#speed) video.pause();
      else if (video.paused && !video.ended && lead <= 0.02 * this.#speed) video.play().catch(() => {});
    }
  }
}
