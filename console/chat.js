import { post, shared } from "./api.js";
import { attempt, button, element, field, fill, messageOf, number, select } from "./dom.js";
import { markdown } from "./markdown.js";

/** @typedef {{id: string, type: string, function: {name: string, arguments: string}}} Call */
/** @typedef {{role: string, text: string, images: string[], reasoning: string, calls: Call[], callId?: string, note: string, error: string}} Turn */

/** @type {Turn[]} */
const turns = [];
/** @type {AbortController | undefined} */
let running;
/** @type {import("./api.js").Page | undefined} */
let page;

/** @param {string} role @param {Partial<Turn>} rest @returns {Turn} */
function makeTurn(role, rest = {}) {
  return { role, text: "", images: [], reasoning: "", calls: [], note: "", error: "", ...rest };
}

/** @param {Turn} turn */
function messageFor(turn) {
  const parts = [
    ...turn.images.map((url) => ({ type: "image_url", image_url: { url } })),
    { type: "text", text: turn.text },
  ];
  return {
    role: turn.role,
    content: parts,
    reasoning_content: turn.reasoning,
    tool_calls: turn.calls,
    tool_call_id: turn.callId,
  };
}

/** The node of a turn, and what brings it up to date. @param {Turn} turn */
function viewOf(turn) {
  const thought = element("pre");
  const fold = element("details", "faint", element("summary", "", "Reasoning"), thought);
  const body = element("div", "stack");
  const node = element("article", `card turn ${turn.role === "assistant" ? "assistant" : "user"}`, fold, body);
  const update = () => {
    fold.hidden = turn.reasoning === "";
    thought.textContent = turn.reasoning;
    fill(
      body,
      ...turn.images.map((src) => element("img", { src, alt: "An attached image" })),
      turn.role === "tool" && element("small", "", "Tool result"),
      ...(turn.role === "assistant" ? markdown(turn.text) : [turn.text]),
      ...turn.calls.map((call) => element("pre", "", `${call.function.name}(${call.function.arguments})`)),
      turn.error !== "" && element("p", "bad", turn.error),
      turn.note !== "" && element("small", "", turn.note),
    );
  };
  update();
  return { node, update };
}

/** @param {Response} response */
async function* eventsOf(response) {
  const reader = /** @type {ReadableStream<BufferSource>} */ (response.body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

/** @param {Turn} turn @param {object} options @param {() => void} changed */
async function generate(turn, options, changed) {
  running = new AbortController();
  const messages = turns.slice(0, -1).map(messageFor);
  const response = await post(
    "v1/chat/completions",
    { ...options, messages, stream: true, return_progress: true },
    running.signal,
  );
  for await (const event of eventsOf(response)) {
    if (event.error) throw new Error(event.error.message);
    const delta = event.choices[0]?.delta ?? {};
    turn.text += delta.content ?? "";
    turn.reasoning += delta.reasoning_content ?? "";
    for (const call of delta.tool_calls ?? []) {
      turn.calls[call.index] ??= {
        id: call.id,
        type: "function",
        function: { name: call.function.name, arguments: "" },
      };
      turn.calls[call.index].function.arguments += call.function.arguments ?? "";
    }
    const { prompt_progress: progress, timings } = event;
    turn.note = progress ? `Reading: ${number(progress.processed)} of ${number(progress.total)} tokens` : "";
    if (timings)
      turn.note = `${number(timings.predicted_n)} tokens at ${number(timings.predicted_per_second)} tokens/s · read ${number(timings.prompt_n)} at ${number(timings.prompt_per_second)} tokens/s, ${number(timings.cache_n)} cached`;
    changed();
  }
}

/** @param {File} file @returns {Promise<string>} */
function dataUrl(file) {
  return new Promise((done, failed) => {
    const reader = new FileReader();
    reader.onload = () => done(String(reader.result));
    reader.onerror = () => failed(reader.error);
    reader.readAsDataURL(file);
  });
}

function makePage() {
  const list = element("div", "stack");
  const empty = element("p", "empty");
  const text = element("textarea", { rows: 2, ariaLabel: "Message" });
  const files = element("input", { type: "file", accept: "image/png,image/jpeg,image/webp", multiple: true });
  const tools = element("textarea", { rows: 2, placeholder: "A JSON array, in OpenAI's shape", spellcheck: false });
  const thinking = select([
    ["", "The model's choice"],
    ["on", "On"],
    ["off", "Off"],
  ]);
  const send = element("button", "primary", "Send");
  const stop = button("Stop", () => running?.abort());
  const retry = button("Retry", async () => {
    while (turns.at(-1)?.role === "assistant") turns.pop();
    await answer();
  });
  const clear = button(
    "New chat",
    () => {
      running?.abort();
      turns.length = 0;
      fill(list);
      update();
    },
    "quiet",
  );
  const unanswered = () =>
    turns
      .findLast((turn) => turn.role === "assistant")
      ?.calls.find((call) => !turns.some((turn) => turn.callId === call.id));

  function update() {
    const usable = shared.state.model !== null || shared.state.phase === "asleep";
    empty.hidden = turns.length > 0;
    empty.textContent = usable
      ? "Ask anything. The conversation stays in this tab."
      : "Load a model first, under Models.";
    send.disabled = !usable || running !== undefined;
    stop.hidden = running === undefined;
    retry.hidden = running !== undefined || turns.length === 0;
    const call = unanswered();
    text.placeholder = call ? `The result of ${call.function.name}` : "Message. Shift+Enter starts a new line.";
  }

  async function answer() {
    const options = {
      tools: tools.value.trim() ? JSON.parse(tools.value) : undefined,
      enable_thinking: thinking.value ? thinking.value === "on" : undefined,
    };
    const turn = makeTurn("assistant", { note: "Waiting…" });
    const view = viewOf(turn);
    fill(list, ...turns.map((earlier) => viewOf(earlier).node), view.node);
    turns.push(turn);
    let frame = 0;
    const changed = () => {
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => {
        const follows = innerHeight + scrollY > document.body.scrollHeight - 200;
        view.update();
        if (follows && list.isConnected) scrollTo(0, document.body.scrollHeight);
      });
    };
    const finished = generate(turn, options, changed);
    update();
    await finished.catch((error) =>
      Object.assign(turn, running?.signal.aborted ? { note: "Stopped" } : { note: "", error: messageOf(error) }),
    );
    running = undefined;
    changed();
    update();
  }

  async function submit() {
    if (send.disabled || (text.value.trim() === "" && !files.files?.length)) return;
    const callId = unanswered()?.id;
    turns.push(
      makeTurn(callId ? "tool" : "user", {
        text: text.value,
        images: await Promise.all([...(files.files ?? [])].map(dataUrl)),
        callId,
      }),
    );
    text.value = files.value = "";
    if (unanswered()) fill(list, ...turns.map((turn) => viewOf(turn).node));
    else await answer();
  }

  const more = element(
    "details",
    "",
    element("summary", "faint", "Images, tools and reasoning"),
    element("div", "grid", field("Images", files), field("Reasoning", thinking), field("Tools", tools)),
  );
  const form = element(
    "form",
    "card composer",
    text,
    element("div", "row", send, stop, retry, element("span", "grow"), clear),
    more,
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(submit);
  };
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  return { node: element("div", "stack", empty, list, form), update };
}

export function chatPage() {
  page ??= makePage();
  return page;
}
