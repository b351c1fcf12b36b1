const plots = new Map();

function redraw(which) {
  for (const plot of plots.values()) if (plot?.element.clientWidth && which(plot)) setTimeout(() => plot.draw());
}

function toggle(keys) {
  for (const key of keys) hidden.delete(key) || hidden.add(key);
  for (const button of document.querySelectorAll(".legend button")) button.ariaPressed = !hidden.has(button.dataset.key);
  redraw((plot) => plot.panel.series?.some((series) => keys.includes(series.key)));
}

async function start(element) {
  const panel = JSON.parse(element.closest(".card").querySelector("script").textContent);
  const plot = new (panel.kind === "heatmap" ? Heatmap : Chart)(element, panel);
  await plot.draw();
  plot.listen?.();
  plots.set(element, plot);
  element.addEventListener("keydown", (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key === "s") plot.save();
    else if (plot.press(key)) event.preventDefault();
  });
  for (const button of plot.card.querySelectorAll(".tools button")) {
    button.addEventListener("click", () => (button.value === "s" ? plot.save() : plot.press(button.value)));
  }
  takeTouches(plot);
  element.classList.add("drawn");
}

// Plotly would take every swipe for a zoom. So it sees no touches: a tap reads a value, and a sideways swipe pans.
function takeTouches(plot) {
  let began;
  const on = (name, react) => plot.element.addEventListener(name, react, { capture: true, passive: name !== "touchend" });
  on("touchstart", (event) => {
    event.stopPropagation();
    began = event.touches.length === 1 ? event.touches[0] : null;
  });
  on("touchmove", (event) => event.stopPropagation());
  on("touchend", (event) => {
    event.stopPropagation();
    const [ended] = event.changedTouches;
    if (!began) return;
    const [across, down] = [ended.clientX - began.clientX, ended.clientY - began.clientY].map(Math.abs);
    if (across < 10 && down < 10) {
      if (event.cancelable) event.preventDefault(); // or the browser would repeat it as a click
      plot.tap(plot.shares(ended));
    } else if (across > 2 * down) plot.slide?.(plot.shares(ended)[0] - plot.shares(began)[0]);
  });
}

// A plot is drawn once it has a size, each in a task of its own so that a long page stays responsive.
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.contentRect.width)) {
    if (plots.has(target)) redraw((plot) => plot.element === target);
    else setTimeout(start, 0, target), plots.set(target, null);
  }
});
document.querySelectorAll(".plot").forEach((element) => sizes.observe(element));
document.querySelectorAll(".legend button").forEach((each) => each.addEventListener("click", () => toggle([each.dataset.key])));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw(() => true));
