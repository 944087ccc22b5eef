// Tells a deliberate answer from a slip: the second half of a double click, a held key, or a press before the pair showed.

const LOOK_MS = 700; // Longer than a double click, and than the wait before a held key repeats.
const REPEAT_MS = 250;

export class Guard {
  #since = null;
  #seenAt = Infinity;
  #lastPress = { key: null, time: -Infinity };

  // `onScreen` says whether the thing to be answered is there to see. `onSeen` is called once it has been, for long enough.
  constructor(onScreen, onSeen) {
    const watch = () => {
      const now = performance.now();
      this.#since = onScreen() ? (this.#since ?? now) : null;
      if (!this.seen() && this.#since !== null && now - this.#since >= LOOK_MS) {
        this.#seenAt = now;
        onSeen();
      }
      requestAnimationFrame(watch);
    };
    requestAnimationFrame(watch);
    // A hidden tab gets no animation frames, and its time there must not count.
    document.addEventListener("visibilitychange", () => (this.#since = null));
  }

  reset() {
    this.#since = null;
    this.#seenAt = Infinity;
  }

  // For a further question about what has been on screen all along.
  waive() {
    this.#seenAt = performance.now();
  }

  seen() {
    return this.#seenAt !== Infinity;
  }

  // An event counts from when it was made, not from when a busy page got round to it.
  admits(event) {
    if (event.type === "keydown") {
      // A remote desktop sends a held key as separate presses.
      const { key, time } = this.#lastPress;
      this.#lastPress = { key: event.key, time: event.timeStamp };
      if (event.repeat || (key === event.key && event.timeStamp - time < REPEAT_MS)) return false;
    }
    return event.detail <= 1 && event.timeStamp >= this.#seenAt;
  }
}

export function inViewport(element) {
  const { top, height } = element.getBoundingClientRect();
  return height > 0 && top + height / 2 >= 0 && top + height / 2 <= innerHeight;
}
