// Pairs of clips, downloaded and decoded up to their first frame before they are needed.

export class Clips {
  #pairs = new Map();

  // Resolves to a { video, frames } for each side.
  get(token, view, sides) {
    const urls = urlsOf(token, view, sides);
    if (!this.#pairs.has(urls[0])) {
      const stop = new AbortController();
      const pair = { token, stop, both: Promise.all(urls.map((url) => load(url, stop.signal))) };
      pair.both.catch(() => this.#pairs.get(urls[0]) === pair && this.#drop(urls[0]));
      this.#pairs.set(urls[0], pair);
    }
    return this.#pairs.get(urls[0]).both;
  }

  keepOnly(...tokens) {
    for (const [key, pair] of this.#pairs) if (!tokens.includes(pair.token)) this.#drop(key);
  }

  #drop(key) {
    this.#pairs.get(key).stop.abort();
    this.#pairs.delete(key);
  }
}

function urlsOf(token, view, sides) {
  const query = view ? `?view=${encodeURIComponent(view)}` : "";
  return sides.map((side) => `clips/${encodeURIComponent(token)}/${side}.mp4${query}`);
}

async function load(url, signal) {
  const unreachable = () => {
    throw new Error("The clips did not arrive, since the server does not answer. Check that pref-gen label is running.");
  };
  const response = await fetch(url, { signal }).catch(unreachable);
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error ?? `The server failed to send a clip (${response.status}).`);
  }
  const blob = await response.blob().catch(unreachable);
  signal.throwIfAborted();
  const video = document.createElement("video");
  Object.assign(video, { muted: true, playsInline: true, disablePictureInPicture: true, preload: "auto" });
  await new Promise((resolve, reject) => {
    video.onloadeddata = resolve;
    video.onerror = () => reject(new Error("This browser cannot play H.264 video. Try Chrome, Firefox or Safari."));
    signal.addEventListener("abort", () => {
      URL.revokeObjectURL(video.src);
      video.removeAttribute("src");
      video.load();
      reject(signal.reason);
    });
    video.src = URL.createObjectURL(blob);
    video.load();
  });
  return { video, frames: Number(response.headers.get("Frame-Count")) };
}
