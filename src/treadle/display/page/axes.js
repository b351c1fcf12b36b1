// Plotly reads a subset of HTML in every label, so users' text is escaped for it.
const safe = (text) => String(text ?? "").replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
const LETTER = 7; // pixels
const IN_FULL = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 12 });
const rounded = (value) => (typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(6) : value);

function written(value) {
  if (typeof value !== "number") return String(value ?? "not finite");
  const size = Math.abs(value);
  if (size && (size < 1e-5 || size >= 1e12)) return Number(value.toPrecision(12)).toExponential();
  return IN_FULL.format(value);
}

function axis(title, more) {
  const line = theme("--rule");
  const text = { text: safe(title), standoff: 6, font: { size: 11.5 } };
  return { title: text, gridcolor: line, linecolor: line, zeroline: false, automargin: true, ticklabelstandoff: 4, ...more };
}

function evenTicks([low, high], most, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const steps = [0.5, 1, 2, 5, 10].map((each) => each * power);
  const place = steps.findIndex((step) => step * most >= high - low);
  const [finer, ticks] = [steps[place - 1], steps[place]].map((step) => multiples(Math.max(least, step), low, high));
  // One tick would give no scale.
  return ticks.length > 1 ? ticks : finer.filter((_, n) => finer.length <= most || n % 2 === 0);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.min(50, Math.floor(high / step) - first + 1) }, (_, n) => (first + n) * step);
}

// The range is in powers of ten, as Plotly has it.
function logTicks([low, high]) {
  if (high - low > 3.5) return evenTicks([low, high], 8, 1).map((power) => 10 ** power);
  const round = [0, 1, 2, 3, 4].flatMap((n) => [1, 2, 5].map((each) => each * 10 ** (Math.floor(low) + n)));
  const inside = round.filter((value) => value >= 10 ** low && value <= 10 ** high);
  return inside.length >= 3 ? inside : evenTicks([10 ** low, 10 ** high], 6);
}

const labelled = (ticks) => ({ tickvals: ticks, ticktext: ticks.map(written), tickangle: 0 });

// A range with a margin around the values. A constant gets one in proportion to itself.
function around(values, isLog = false) {
  const [low, high] = values.length ? extent(values) : [0, 1];
  const isFlat = high - low <= 1e-10 * Math.abs(high);
  const margin = !isFlat ? 0.05 * (high - low) : isLog ? 0.35 : Math.abs(high) / 2 || 1;
  return [low - margin, high + margin];
}

// What charts and heat maps share. Each draws itself from its own state, with `figure`, and takes keys with `press`.
class Plot {
  constructor(element, panel) {
    Object.assign(this, { element, panel, card: element.closest(".card") });
  }

  async draw() {
    const [data, own] = this.figure();
    const layout = {
      width: this.element.clientWidth,
      height: this.element.clientHeight,
      margin: { l: 10, r: 16, t: 6, b: 10 },
      font: { family: getComputedStyle(this.element).fontFamily, size: 11.5, color: theme("--soft") },
      paper_bgcolor: theme("--card"),
      plot_bgcolor: theme("--card"),
      hovermode: "closest",
      showlegend: false,
      ...own,
    };
    await Plotly.react(this.element, data, layout, { displayModeBar: false, doubleClick: false, showTips: false });
  }

  say(text) {
    this.card.querySelector("output").textContent = text;
  }

  save() {
    const layout = { ...this.element.layout, width: 1000, height: Math.max(600, this.element.clientHeight), showlegend: true };
    Plotly.downloadImage({ data: this.element.data, layout }, { filename: this.panel.title || "chart", width: null, height: null });
  }

  // A pointer's place as shares of the drawing area, from its lower left corner.
  shares({ clientX, clientY }) {
    const box = this.element.querySelector(".nsewdrag").getBoundingClientRect();
    return [(clientX - box.left) / box.width, (box.bottom - clientY) / box.height];
  }
}
