// Two clips that start together, stay in step, and loop after a short rest on their last frame.

const REST_MS = 500;
const DRIFT_SECONDS = 0.1;

export class Player {
  #videos;
  #downloads = new Map();
  #turn = 0;
  #playing = false;
  #paused = false;
  #restingSince = null;

  constructor(videos, timeline) {
    this.#videos = videos;
    const tick = (now) => {
      if (this.#playing && !this.#paused) this.#keepInStep(now);
      const longer = videos[1].duration > videos[0].duration ? videos[1] : videos[0];
      timeline.value = longer.currentTime / longer.duration || 0;
      requestAnimationFrame(tick);
    };
    requestAnimationFrame(tick);
  }

  // Resolves to whether the pair is playing; it is not if another was asked for meanwhile.
  async show(token, nextToken) {
    const turn = this.clear();
    for (const known of this.#downloads.keys()) {
      if (known !== token && known !== nextToken) this.#downloads.delete(known);
    }
    const blobs = await this.#download(token);
    if (turn !== this.#turn) return false;
    await Promise.all(this.#videos.map((video, side) => load(video, blobs[side])));
    if (turn !== this.#turn) return false;
    this.#playing = true;
    this.#restart();
    if (nextToken) this.#download(nextToken).catch(() => {});
    return true;
  }

  clear() {
    this.#playing = this.#paused = false;
    for (const video of this.#videos) {
      URL.revokeObjectURL(video.src);
      video.removeAttribute("src");
      video.load();
    }
    return ++this.#turn;
  }

  togglePause() {
    this.#paused = !this.#paused;
    if (this.#paused) this.#videos.forEach((video) => video.pause());
  }

  #download(token) {
    if (!this.#downloads.has(token)) {
      const both = Promise.all(["left", "right"].map((side) => fetchClip(`clips/${token}/${side}.mp4`)));
      both.catch(() => this.#downloads.delete(token));
      this.#downloads.set(token, both);
    }
    return this.#downloads.get(token);
  }

  #restart() {
    this.#restingSince = null;
    for (const video of this.#videos) {
      video.currentTime = 0;
      video.play().catch(() => {});
    }
  }

  #keepInStep(now) {
    const [left, right] = this.#videos;
    if (left.ended && right.ended) {
      this.#restingSince ??= now;
      if (now - this.#restingSince > REST_MS) this.#restart();
      return;
    }
    // The clip that is ahead waits for the other. Seeking would stall it and start the drift again.
    for (const [video, other] of [[left, right], [right, left]]) {
      const lead = other.ended ? 0 : video.currentTime - other.currentTime;
      if (lead > DRIFT_SECONDS) video.pause();
      else if (video.paused && !video.ended && lead <= 0.02) video.play().catch(() => {});
    }
  }
}

async function fetchClip(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error((await response.json()).error);
  return response.blob();
}

function load(video, blob) {
  return new Promise((resolve, reject) => {
    video.onloadeddata = resolve;
    video.onerror = () => reject(new Error("This browser cannot play H.264 video. Try Chrome, Firefox or Safari."));
    video.src = URL.createObjectURL(blob);
  });
}
