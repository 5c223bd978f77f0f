import { bytes, element, number } from "./dom.js";

/** @typedef {{prompt_tokens: number, cached_tokens: number, drafted: number, accepted: number, used_tokens: number, context: number, busy_seconds: number, devices: {used_bytes: number, total_bytes: number}[]}} Engine */
/** @typedef {{seconds: number, read_tokens: number, read_seconds: number, written_tokens: number, processor_seconds: number, host_used_bytes: number, host_total_bytes: number, engine: Engine | null}} Sample */
/** @typedef {{title: string, value: (now: Sample, before: Sample) => number | undefined, show: (value: number) => string, most?: (now: Sample) => number | undefined}} Series */

export const keptSamples = 120;

/** @param {number} value */
const rate = (value) => `${number(value)} tokens/s`;
/** @param {number} value */
const percent = (value) => `${Math.round(value)}%`;
/** @param {number} part @param {number} whole */
const share = (part, whole) => (whole > 0 ? Math.max(0, Math.min(100, (100 * part) / whole)) : undefined);

/** @type {Series[]} */
const series = [
  {
    title: "Reading prompts",
    show: rate,
    value: (now, before) =>
      now.read_seconds > before.read_seconds
        ? (now.read_tokens - before.read_tokens) / (now.read_seconds - before.read_seconds)
        : 0,
  },
  {
    title: "Generating",
    show: rate,
    value: (now, before) => (now.written_tokens - before.written_tokens) / (now.seconds - before.seconds),
  },
  {
    title: "Drafts accepted",
    show: percent,
    most: () => 100,
    value: ({ engine }) => share(engine?.accepted ?? 0, engine?.drafted ?? 0),
  },
  {
    title: "Prompt tokens from the cache",
    show: percent,
    most: () => 100,
    value: ({ engine }) =>
      engine ? share(engine.cached_tokens, engine.cached_tokens + engine.prompt_tokens) : undefined,
  },
  {
    title: "Context in use",
    show: (value) => `${number(value)} tokens`,
    most: ({ engine }) => engine?.context,
    value: ({ engine }) => engine?.used_tokens,
  },
  {
    title: "Devices at work",
    show: percent,
    most: () => 100,
    value: (now, before) =>
      now.engine && before.engine
        ? share(now.engine.busy_seconds - before.engine.busy_seconds, now.seconds - before.seconds)
        : undefined,
  },
  {
    title: "Device memory",
    show: bytes,
    most: ({ engine }) => engine?.devices.reduce((sum, device) => sum + device.total_bytes, 0),
    value: ({ engine }) => engine?.devices.reduce((sum, device) => sum + device.used_bytes, 0),
  },
  { title: "Host memory", show: bytes, most: (now) => now.host_total_bytes, value: (now) => now.host_used_bytes },
  {
    title: "Processor load",
    show: percent,
    most: () => 100,
    value: (now, before) => share(now.processor_seconds - before.processor_seconds, now.seconds - before.seconds),
  },
];

/** @param {Series} metric */
function chartOf(metric) {
  const canvas = element("canvas", { role: "img", ariaLabel: `${metric.title}, over the last two minutes` });
  const figure = element("span", "figure");
  const peak = element("small");
  const scale = { display: false, min: 0, max: /** @type {number | undefined} */ (undefined) };
  /** @type {(number | null)[]} */
  const data = [];
  const Chart = Reflect.get(window, "Chart");
  const chart = new Chart(canvas, {
    type: "line",
    data: {
      datasets: [
        { data, fill: true, borderColor: "#d9772b", backgroundColor: "#d9772b30", borderWidth: 1.5, pointRadius: 0 },
      ],
    },
    options: {
      animation: false,
      maintainAspectRatio: false,
      events: [],
      plugins: { legend: { display: false } },
      scales: { x: { display: false }, y: scale },
    },
  });
  /** @param {Sample[]} samples */
  const update = (samples) => {
    const values = samples.slice(1).map((now, i) => metric.value(now, samples[i]) ?? null);
    chart.data.labels = Array(Math.max(20, values.length)).fill("");
    data.splice(0, data.length, ...Array(chart.data.labels.length - values.length).fill(null), ...values);
    const last = values.at(-1) ?? null;
    const most = samples.length > 0 ? metric.most?.(samples[samples.length - 1]) : undefined;
    figure.textContent = last === null ? "–" : metric.show(last);
    peak.textContent = metric.most
      ? most && most !== 100
        ? `of ${metric.show(most)}`
        : ""
      : `peak ${number(Math.max(0, ...values.map(Number)))}`;
    chart.options.scales.y.max = most;
    chart.update();
  };
  return {
    node: element(
      "section",
      "card",
      element("h2", "faint", metric.title),
      element("div", "row", figure, peak),
      element("div", "chart", canvas),
    ),
    update,
  };
}

export function makeCharts() {
  const charts = series.map(chartOf);
  /** @param {Sample[]} samples */
  const update = (samples) => {
    for (const chart of charts) chart.update(samples);
  };
  return { node: element("div", "grid", ...charts.map((chart) => chart.node)), update };
}
