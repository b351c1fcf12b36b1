// The names of the series that are hidden, in every chart.
const hidden = new Set();

class Chart extends Plot {
  isLog = false;
  zoom = {}; // the ranges that the reader has chosen, by axis
  cursor = null; // the point that is being read: its series, and its place there

  constructor(element, panel) {
    super(element, panel);
    // On an axis of text, each text stands at its place in this list.
    this.texts = {};
    for (const name of ["x", "y"]) {
      const values = panel.series.flatMap((series) => series[name]).filter((value) => value !== null);
      if (values.some((value) => typeof value === "string")) this.texts[name] = [...new Set(values)];
    }
    for (const series of panel.series) {
      const [xs, ys] = ["x", "y"].map((name) => series[name].map((v) => (v === null ? v : (this.texts[name]?.indexOf(v) ?? v))));
      series.points = xs.map((x, n) => ({ x, y: ys[n], n }));
    }
    const points = panel.series.flatMap((series) => series.points);
    this.hasWholeXs = points.every(({ x }) => Number.isInteger(x));
    this.logBox = this.card.querySelector("input");
    this.logBox.disabled = Boolean(this.texts.y) || !points.some(({ y }) => y > 0);
  }

  get shown() {
    return this.panel.series.filter((series) => !hidden.has(series.key));
  }

  drawable(series) {
    return series.points.filter(({ x, y }) => x !== null && y !== null && (y > 0 || !this.isLog));
  }

  height(y) {
    return this.isLog ? Math.log10(y) : y;
  }

  ranges() {
    const points = this.shown.flatMap((series) => this.drawable(series));
    const x = this.zoom.x ?? around(points.map((point) => point.x));
    const inside = points.filter((point) => point.x >= x[0] && point.x <= x[1]);
    const heights = (inside.length > 1 ? inside : points).map((point) => this.height(point.y));
    return { x, y: this.zoom.y ?? around(heights, this.isLog) };
  }

  traces(series) {
    const { color, dash } = series.look;
    const hasDots = series.x.length <= (this.panel.series.length > 8 ? 3 : 40); // they would hide a crowd's dashes
    const trace = {
      x: series.points.map((point) => point.x),
      y: series.points.map((point) => point.y),
      text: series.points.map((point) => this.reading(series, point).map(safe).join("<br>")),
      name: safe(series.name),
      mode: !series.joined ? "markers" : hasDots ? "lines+markers" : "lines",
      line: { color, dash, width: 1.8, simplify: false },
      marker: { color, size: series.joined && series.x.length > 1 ? 5 : 9 },
      hoverinfo: "text",
    };
    if (!series.means) return [trace];
    const faint = { ...trace, opacity: 0.35, showlegend: false, line: { color, width: 1, simplify: false } };
    return [faint, { ...trace, ...series.means, mode: "lines", text: null, hoverinfo: "skip" }];
  }

  reading(series, { n }) {
    const [x, y] = [series.x[n], series.y[n]].map(rounded);
    const place = `${this.panel.x ?? ""} ${written(x)}`.trim();
    return [series.name, series.labels?.[n], `${place}: ${written(y)}`].filter((part) => part != null);
  }

  figure() {
    const { x, y } = this.ranges();
    const widest = Math.max(4, written(Math.round(x[1])).length, this.hasWholeXs ? 0 : 7);
    const room = clamp(Math.floor((this.element.clientWidth - 70) / (LETTER * widest + 14)), 3, 10);
    const ticks = { x: labelled(evenTicks(x, room, +this.hasWholeXs)), y: labelled(this.isLog ? logTicks(y) : evenTicks(y, 7)) };
    for (const [name, texts] of Object.entries(this.texts)) ticks[name] = { tickvals: [...texts.keys()], ticktext: texts.map(safe) };
    const data = this.shown.flatMap((series) => (series.traces ??= this.traces(series)));
    if (this.cursor && this.shown.includes(this.cursor.series)) {
      const marker = { symbol: "circle-open", size: 13, color: theme("--ink"), line: { width: 2 } };
      data.push({ x: [this.cursor.point.x], y: [this.cursor.point.y], marker, hoverinfo: "skip", showlegend: false });
    }
    const xaxis = axis(this.panel.x, { type: "linear", range: [...x], ...ticks.x });
    const yaxis = axis(this.panel.y, { type: this.isLog ? "log" : "linear", range: [...y], ...ticks.y });
    return [data, { xaxis, yaxis }];
  }

  listen() {
    this.logBox.addEventListener("change", () => this.press("l"));
    this.element.on("plotly_relayout", (change) => {
      const moved = ["x", "y"].filter((name) => Object.keys(change).some((key) => key.startsWith(`${name}axis.range[`)));
      for (const name of moved) this.zoom[name] = [...this.element.layout[`${name}axis`].range];
      if (moved.length) this.draw();
    });
    this.element.on("plotly_doubleclick", () => this.press("0"));
  }

  // Returns whether the key means something here.
  press(key) {
    const actions = {
      ArrowLeft: () => this.walk(-1),
      ArrowRight: () => this.walk(1),
      PageUp: () => this.walk(-0.1),
      PageDown: () => this.walk(0.1),
      Home: () => this.walk(-Infinity),
      End: () => this.walk(Infinity),
      ArrowUp: () => this.turn(-1),
      ArrowDown: () => this.turn(1),
      "+": () => this.scale(0.5),
      "=": () => this.scale(0.5),
      "-": () => this.scale(2),
      0: () => (this.zoom = {}),
      Escape: () => ((this.zoom = {}), (this.cursor = null), this.say("")),
      l: () => !this.logBox.disabled && ((this.logBox.checked = this.isLog = !this.isLog), delete this.zoom.y),
      h: () => this.cursor && toggle([this.cursor.series.key]),
      a: () => toggle([...hidden]),
    };
    if (!Object.hasOwn(actions, key)) return false;
    actions[key]();
    this.draw();
    return true;
  }

  read(series, point) {
    if (!point) return;
    this.cursor = { series, point };
    this.say(this.reading(series, point).join(", "));
    const [low, high] = this.zoom.x ?? [];
    if (point.x < low || point.x > high) this.zoom = { x: [point.x - (high - low) / 2, point.x + (high - low) / 2] };
  }

  // By points, or by a share of the curve. The first key reads the last point in sight.
  walk(distance) {
    const isReading = this.shown.includes(this.cursor?.series);
    const series = isReading ? this.cursor.series : this.shown.find((each) => this.drawable(each).length);
    if (!series) return;
    const points = this.drawable(series);
    const stride = Math.abs(distance) < 1 ? Math.sign(distance) * Math.ceil(points.length * Math.abs(distance)) : distance;
    const last = points.findLastIndex((point) => !(point.x > this.zoom.x?.[1]));
    const place = isReading || !Number.isFinite(stride) ? points.indexOf(this.cursor?.point) + stride : last;
    this.read(series, points[clamp(place, 0, points.length - 1)]);
  }

  // To the next series, at the nearest x.
  turn(direction) {
    if (!this.cursor) return this.walk(0);
    const all = this.shown.filter((each) => this.drawable(each).length);
    const series = all.at((all.indexOf(this.cursor.series) + direction) % all.length);
    if (series) this.read(series, least(this.drawable(series), (point) => Math.abs(point.x - this.cursor.point.x)));
  }

  scale(factor) {
    const [low, high] = this.ranges().x;
    const centre = clamp(this.cursor?.point.x ?? (low + high) / 2, low, high);
    const x = [centre + (low - centre) * factor, centre + (high - centre) * factor];
    if (x[1] - x[0] < (this.hasWholeXs ? 1 : 1e-9 * Math.abs(centre))) return;
    this.zoom = {};
    const whole = this.ranges().x;
    if (x[1] - x[0] < 0.999 * (whole[1] - whole[0])) this.zoom = { x };
  }

  tap([across, up]) {
    const { x, y } = this.ranges();
    const share = (value, [low, high]) => (value - low) / (high - low);
    const all = this.shown.flatMap((series) => this.drawable(series).map((point) => [series, point]));
    const nearest = least(all, ([, point]) => Math.hypot(share(point.x, x) - across, (share(this.height(point.y), y) - up) / 2));
    if (nearest) this.read(...nearest);
    this.draw();
  }

  slide(share) {
    if (!this.zoom.x) return;
    const [low, high] = this.zoom.x;
    this.zoom = { x: [low - share * (high - low), high - share * (high - low)] };
    this.draw();
  }
}

const least = (items, size) => items.reduce((best, item) => (size(item) < size(best) ? item : best), items[0]);
