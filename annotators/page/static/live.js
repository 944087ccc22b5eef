// A run that learns meanwhile: its progress, and a clip of its newest policy.

import { Clips } from "./clips.js";
import { $, recall, setText } from "./dom.js";

const clips = new Clips();
let shown = null;

// The clip is asked for only when the page is `idle`, since it would be drawn before the pair on screen.
export async function showLive({ live, views, stopped }, idle) {
  $("live").hidden = !live || Boolean(stopped);
  if (!live) return;
  setText($("live-status"), live.status);
  if (!idle || !live.clip || live.clip === shown) return;
  shown = live.clip;
  clips.keepOnly(shown);
  try {
    const [{ video }] = await clips.get(shown, views.includes(recall("view")) ? recall("view") : null, ["left"]);
    $("live-clip").replaceChildren(Object.assign(video, { loop: true, autoplay: true }));
    await video.play();
  } catch {
    if (shown === live.clip) shown = null;
  }
}
