const MOST_LABELS = 200;
const [ROW, ROOMY_ROW] = [22, 32]; // pixels

class Heatmap extends Plot {
  cursor = null; // the row and column that are being read

  constructor(element, panel) {
    super(element, panel);
    const { rows, columns, values } = panel;
    this.cells = rows.length <= 40 && columns.length <= 12 ? cellTexts(values) : null;
    [this.rowTicks, this.columnTicks] = [rows, columns].map(ticksFor);
    const longest = (texts) => LETTER * Math.max(...texts.map((text) => text.length));
    const [left, below] = [this.rowTicks, this.columnTicks].map((ticks) => longest(ticks.ticktext));
    const column = this.cells ? longest(this.cells.flat()) + 4 : 16;
    // It grows until every label has room, and scrolls sideways on a narrow screen.
    element.style.minWidth = `${left + column * this.columnTicks.tickvals.length + (this.cells ? 40 : 110)}px`;
    const row = rows.length > 12 ? ROW : ROOMY_ROW;
    element.style.height = `${Math.max(120, row * this.rowTicks.tickvals.length) + below + 50}px`;
    this.labelWidth = below;
    this.room = () => (element.clientWidth - left - 110) / this.columnTicks.tickvals.length;
  }

  figure() {
    const { rows, columns, values, marks = [] } = this.panel;
    const trace = {
      type: "heatmap",
      z: values,
      hovertext: rows.map((_, row) => columns.map((_, column) => safe(this.reading(row, column)))),
      hoverinfo: "text",
      colorscale: [[0, theme("--wash")], [1, theme(this.cells ? "--heat" : "--accent")]],
      colorbar: { thickness: 10, outlinewidth: 0, exponentformat: "e" },
      ...(this.cells && { text: this.cells, texttemplate: "%{text}", textfont: { size: 11, color: theme("--ink") }, showscale: false }),
    };
    const outline = ([row, column], color) => {
      const corners = { x0: column - 0.47, x1: column + 0.47, y0: row - 0.45, y1: row + 0.45 };
      return { type: "rect", ...corners, line: { color, width: 2.5 } };
    };
    const shapes = marks.map((mark) => outline(mark, theme("--mark")));
    if (this.cursor) shapes.push(outline(this.cursor, theme("--ink")));
    const common = { showgrid: false, fixedrange: true, ticks: "", ticklabeloverflow: "allow" };
    const tickangle = this.labelWidth < this.room() ? 0 : -90;
    const xaxis = axis(this.panel.x, { ...common, ...this.columnTicks, tickangle, range: [-0.5, columns.length - 0.5] });
    const yaxis = axis(this.panel.y, { ...common, ...this.rowTicks, range: [rows.length - 0.5, -0.5] });
    return [[trace], { xaxis, yaxis, shapes }];
  }

  reading(row, column) {
    const isMarked = this.panel.marks?.some((mark) => mark[0] === row && mark[1] === column);
    const number = written(rounded(this.panel.values[row][column]));
    return `${this.panel.rows[row]}, ${this.panel.columns[column]}: ${number}${isMarked ? " (outlined)" : ""}`;
  }

  read(row, column) {
    this.cursor = [clamp(row, 0, this.panel.rows.length - 1), clamp(column, 0, this.panel.columns.length - 1)];
    this.say(this.reading(...this.cursor));
    this.draw();
  }

  press(key) {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[key];
    if (move) this.read(...(this.cursor?.map((place, n) => place + move[n]) ?? [0, 0]));
    return Boolean(move);
  }

  tap([across, up]) {
    this.read(Math.floor((1 - up) * this.panel.rows.length), Math.floor(across * this.panel.columns.length));
  }
}

// Positions are numbers, since labels may repeat. Labels that count, such as epochs, need not all be there.
function ticksFor(labels) {
  const most = labels.every((label) => /^\d+$/.test(label)) ? 24 : MOST_LABELS;
  const tickvals = [...labels.keys()].filter((place) => place % Math.ceil(labels.length / most) === 0);
  const short = (label) => (label.length > 32 ? `${label.slice(0, 15)}…${label.slice(-16)}` : label);
  return { tickvals, ticktext: tickvals.map((place) => safe(short(labels[place]))) };
}

// With two digits of the spread between the cells, however near each other they are.
function cellTexts(values) {
  const numbers = values.flat().filter((value) => typeof value === "number");
  const [low, high] = extent(numbers);
  const decimals = numbers.every(Number.isInteger) ? 0 : 1 - Math.floor(Math.log10(high - low || Math.abs(high)));
  const isTiny = Math.max(-low, high) < 1e-4 && decimals > 0;
  const text = (value) => (isTiny ? value.toExponential(1) : value.toFixed(clamp(decimals, 0, 7)));
  return values.map((row) => row.map((value) => (typeof value === "number" ? text(value) : "–")));
}
