"use strict";
// Draws each figure from the JSON beside it. Names reach the page only as text, through Plot's own text nodes.
(() => {
  const arms = JSON.parse(document.getElementById("arms").textContent);
  const colour = (point) => `var(--c${arms.indexOf(point.arm) % 10})`;
  const short = d3.format(",.4~r");
  const flat = (lines) =>
    lines.flatMap((line, index) => line.points.map((at) => ({ at, index, arm: line.arm, load: line.load })));
  const place = { x: (point) => point.at[0], y: (point) => point.at[1] };
  const tip = (points, title) => Plot.tip(points, Plot.pointer({ ...place, title, lineWidth: 22 }));

  function tradeoff(chart, lines) {
    const points = flat(lines);
    // An interval from two noisy repeats can be enormous. It is cut at the frame, so that the points stay readable.
    const reach = (axis, high) => [0, d3.max(points, (p) => Math.min(p.at[high], p.at[axis] * 1.4)) * 1.05];
    const bars = { stroke: colour, strokeOpacity: 0.4, clip: true };
    return {
      x: { domain: reach(0, 3) },
      y: { domain: reach(1, 5) },
      marks: [
        Plot.ruleY(points, { ...bars, y: place.y, x1: (p) => p.at[2], x2: (p) => p.at[3] }),
        Plot.ruleX(points, { ...bars, x: place.x, y1: (p) => p.at[4], y2: (p) => p.at[5] }),
        Plot.line(points, { ...place, z: "index", stroke: colour, strokeWidth: 2 }),
        Plot.dot(points, { ...place, r: 4.5, fill: colour, stroke: "var(--surface)" }),
        points.length <= 30 && Plot.text(points, { ...place, text: (p) => short(p.at[6]), dx: 10, dy: -8, fill: colour }),
        tip(points, (p) => `${p.arm}, ${p.load} ${p.at[6]}\n${short(p.at[0])} ${chart.x}\n${short(p.at[1])} ${chart.y}`),
      ],
    };
  }

  function curves(chart, lines) {
    const points = flat(lines);
    const lone = flat(lines.filter((line) => line.points.length === 1));
    return {
      x: { zero: true },
      y: { zero: true },
      marks: [
        Plot.line(points, { ...place, z: "index", stroke: colour, strokeWidth: 1.8 }),
        Plot.dot(lone, { ...place, fill: colour }),
        tip(points, (p) => `${p.arm}\n${short(p.at[0])} ${chart.x}\n${short(p.at[1])} ${chart.y}`),
      ],
    };
  }

  function timeline(chart, lines, width) {
    const visited = arms.filter((arm) => lines.some((line) => line.arm === arm));
    const span = { y: "arm", x1: (line) => line.points[0][0], x2: (line) => line.points[1][0] };
    const strength = (line) => (line.load === "headline" ? 1 : 0.45);
    const failed = lines.filter((line) => !["screen", "headline", "drift"].includes(line.load));
    const margin = Math.min(width / 3, 14 + 7 * d3.max(visited, (arm) => arm.length));
    return {
      height: 60 + 26 * visited.length,
      marginLeft: margin,
      y: { domain: visited, label: null, grid: false, tickFormat: null, axis: null },
      marks: [
        Plot.axisY({ label: null, tickSize: 0, lineWidth: margin / 12, textOverflow: "ellipsis" }),
        Plot.barX(lines, { ...span, fill: colour, fillOpacity: strength, rx: 2, title: "load", tip: true }),
        Plot.text(failed, { y: "arm", x: span.x2, text: "load", textAnchor: "start", dx: 4, fill: "var(--bad)" }),
      ],
    };
  }

  function draw(figure) {
    const chart = JSON.parse(figure.querySelector("script").textContent);
    const holder = figure.querySelector(".chart");
    const load = figure.closest(".panel").querySelector("select")?.value;
    const lines = chart.lines.filter((line) => load === undefined || line.load === load);
    const width = holder.clientWidth;
    const own = ({ tradeoff, timeline }[chart.kind] ?? curves)(chart, lines, width);
    holder.replaceChildren(
      Plot.plot({
        width,
        height: chart.kind === "telemetry" ? 180 : 280,
        marginLeft: 48,
        marginTop: 26,
        marginBottom: 38,
        ariaLabel: chart.title,
        ...own,
        x: { label: chart.x, grid: true, nice: true, ticks: width / 80, ...own.x },
        y: { label: chart.y, grid: true, nice: true, ...own.y },
      }),
    );
  }

  const widths = new Map();
  const resized = new ResizeObserver((entries) => {
    for (const { target } of entries.filter((entry) => widths.get(entry.target) !== entry.target.clientWidth)) {
      widths.set(target, target.clientWidth);
      requestAnimationFrame(() => draw(target));
    }
  });
  for (const figure of document.querySelectorAll("figure")) {
    draw(figure);
    widths.set(figure, figure.clientWidth);
    resized.observe(figure);
  }
  for (const select of document.querySelectorAll("select")) {
    select.addEventListener("change", () => select.closest(".panel").querySelectorAll("figure").forEach(draw));
  }
})();
