import { api, shared } from "./api.js";
import { button, card, element, redraw } from "./dom.js";

/**
 * The latest job of these kinds, with its progress and its log.
 * @param {string[]} kinds
 * @param {() => unknown} onEnd
 */
export function jobView(kinds, onEnd) {
  const head = element("div", "stack");
  const log = element("pre", { tabIndex: 0 });
  const node = card("", head, log);
  node.hidden = true;
  let seen = "";
  let started = false;

  async function update() {
    const latest = shared.state.jobs.find((job) => kinds.includes(job.kind));
    if (!latest || seen === `${latest.id} ${latest.state} ${latest.last_line}`) return;
    const watched = seen !== "" || latest.state === "running" || started;
    seen = `${latest.id} ${latest.state} ${latest.last_line}`;
    /** @type {import("./api.js").Job[]} */
    const jobs = (await api("jobs", { id: latest.id })).jobs;
    const running = latest.state === "running";
    const share = progressOf(latest.last_line);
    redraw(head, [latest.id, latest.state, share], () => [
      element(
        "div",
        "row",
        element("h2", "grow", latest.title),
        running
          ? button("Cancel", () => api("jobs/cancel", { id: latest.id }))
          : element("strong", latest.state === "done" ? "good" : "bad", latest.state),
      ),
      running && element("progress", share === undefined ? "" : { value: share }),
    ]);
    log.textContent = jobs.find((job) => job.id === latest.id)?.lines?.join("\n") || "Starting…";
    node.hidden = false;
    log.scrollTop = log.scrollHeight;
    if (!running && watched) await onEnd();
  }

  /** @param {object} order */
  async function start(order) {
    await api("jobs/start", order);
    started = true;
    shared.state = await api("state");
    await update();
    node.scrollIntoView({ block: "nearest" });
  }

  return { node, update, start };
}

/** Commands print [####    ] or [3/12]. @param {string} line */
function progressOf(line) {
  const bar = line.match(/\[(#*)( *)\]/);
  if (bar) return bar[1].length / (bar[1].length + bar[2].length || 1);
  const count = line.match(/^\[(\d+)\/(\d+)\]/);
  return count ? Number(count[1]) / Number(count[2]) : undefined;
}
