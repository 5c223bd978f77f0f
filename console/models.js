import { api, launchWith } from "./api.js";
import { attempt, button, bytes, card, element, field, fill, messageOf, number, table } from "./dom.js";
import { jobView } from "./jobs.js";

/** @param {import("./api.js").LocalModel} model @param {HTMLElement} cell */
async function showFit(model, cell) {
  try {
    /** @type {import("./api.js").Plan} */
    const plan = await api("fit", { choices: { model: model.path } });
    const partly = plan.host_feed_forward_layers > 0;
    fill(
      cell,
      element(
        "span",
        partly ? "" : "good",
        `${partly ? "Partly on the host" : "Fits"}, with ${number(plan.n_ctx)} tokens`,
      ),
    );
  } catch (error) {
    fill(cell, element("span", "bad", messageOf(error)));
  }
}

/** @param {import("./api.js").LocalModel} model */
async function choose(model) {
  const preset = (await api("presets").catch(() => ({ presets: {} }))).presets[model.preset];
  if (preset?.model === model.path) launchWith(preset, model.preset);
  else launchWith({ model: model.path });
}

/** @param {(order: object) => Promise<void>} start */
function hubCard(start) {
  const words = element("input", { type: "search", placeholder: "Qwen3.6 27B, or owner/name" });
  const results = element("div");
  /** @param {string} repository */
  async function showFiles(repository) {
    /** @type {{name: string, bytes: number}[]} */
    const files = (await api("search", { repository })).found;
    /** @param {string} file */
    const download = (file) =>
      element(
        "div",
        "row",
        button("Download", () => start({ kind: "download", repository, file })),
      );
    const rows = files.map((file) => [file.name, bytes(file.bytes), download(file.name)]);
    fill(
      results,
      table([repository, "Size", ""], rows.length > 0 ? rows : [["Its safetensors", "", download("")]], ""),
    );
  }
  async function search() {
    const text = words.value.trim();
    if (/^[\w.-]+\/[\w.-]+$/.test(text)) return showFiles(text);
    /** @type {{name: string, downloads: number}[]} */
    const found = (await api("search", { words: text })).found;
    const rows = found.map((repository) => [
      repository.name,
      number(repository.downloads),
      element(
        "div",
        "row",
        button("Files", () => showFiles(repository.name)),
      ),
    ]);
    fill(results, table(["Repository", "Downloads", ""], rows, "Nothing with GGUF files has that name."));
  }
  const form = element(
    "form",
    "row fields",
    element("div", "grow", field("Search Hugging Face", words)),
    element("button", "", "Search"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(search);
  };
  return card("Download", form, results);
}

export async function modelsPage() {
  const local = element("section", "card models");
  async function refresh() {
    /** @type {{models: import("./api.js").LocalModel[], folders: string[]}} */
    const { models, folders } = await api("models");
    const cells = models.map(() => element("span", "", element("span", "faint", "Planning…")));
    /** @param {import("./api.js").LocalModel} model */
    const remove = async (model) => {
      if (!confirm(`Delete ${model.path} from the disk?`)) return;
      await api("models/delete", { path: model.path });
      await refresh();
    };
    const rows = models.map((model, i) => [
      element("strong", { title: model.path }, model.name),
      bytes(model.bytes),
      cells[i],
      element(
        "div",
        "row",
        button("Choose", () => choose(model), "primary"),
        button("Delete", () => remove(model), "quiet"),
      ),
    ]);
    fill(
      local,
      element("h2", "", "On this machine"),
      table(
        ["Model", "Size", "Fit", ""],
        rows,
        "No models were found. Download one below, or start Quern with --models-dir.",
      ),
      element("details", "faint", element("summary", "", "Where Quern looks"), element("pre", "", folders.join("\n"))),
    );
    // One at a time, so that polling is never kept waiting.
    (async () => {
      for (const [i, model] of models.entries()) await showFit(model, cells[i]);
    })();
  }
  await refresh();
  const job = jobView(["download"], refresh);
  return { node: element("div", "stack", local, job.node, hubCard(job.start)), update: job.update };
}
