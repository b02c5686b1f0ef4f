// Draws each element with `data-plot`, which drawing.py fills, with uPlot. Users' text is only ever set as text.
"use strict";

const TRACK_HEIGHT = 22;
const AXIS_HEIGHT = 26;
const TIME_STEPS = [-6, -5, -4, -3, -2, -1].flatMap((power) => [1, 2, 5].map((factor) => Number(`${factor}e${power}`)))
  .concat([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200])
  .concat([1, 2, 7, 14, 30, 90, 365].map((days) => days * 86400));
const BYTE_STEPS = Array.from({ length: 60 }, (_, power) => 2 ** power);
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((factor) => factor * 10 ** power)).flat();
const plots = new Map();

function scaled(value, base, units) {
  const power = Math.min(Math.max(Math.floor(Math.log(Math.abs(value) || 1) / Math.log(base) + 1e-9), 0), units.length - 1);
  return `${Number((value / base ** power).toPrecision(4))}${units[power]}`;
}

function inSeconds(value) {
  const [size, unit] = [[3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"]].find(([least]) => value >= least) ?? [1e-6, "µs"];
  return value ? `${Number((value / size).toPrecision(3))} ${unit}` : "0";
}

const FORMATS = {
  "": (value) => scaled(value, 1000, ["", "k", "M", "G", "T"]),
  bytes: (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]),
  seconds: inSeconds,
};

// A canvas knows nothing of the style sheet, so the theme's colours are read from an element.
function colourOf(tone) {
  const probe = document.body.appendChild(Object.assign(document.createElement("i"), { className: `probe ${tone}` }));
  const colour = getComputedStyle(probe).color;
  probe.remove();
  return colour;
}

function timeText(data, seconds, step) {
  const micros = BigInt(data.origin) / 1000n + BigInt(Math.round(seconds * 1e6));
  const time = new Date(Number(micros / 1000n));
  if (step >= 86400) return dayOf(time);
  const digits = Math.max(Math.ceil(-Math.log10(step) - 1e-9), 0);
  const clock = clockOf(time).slice(0, step >= 60 ? 5 : 8) + (digits ? `.${padded(micros % 1000000n, 6).slice(0, digits)}` : "");
  return data.range[1] - data.range[0] > 86400 ? `${dayOf(time).slice(5)} ${clock}` : clock;
}

function axis(more) {
  const line = { stroke: colourOf("rule"), width: 1 };
  return { stroke: colourOf("quiet"), font: "11px system-ui, sans-serif", grid: line, ticks: { show: false }, ...more };
}

function acrossAxis(data) {
  if (data.origin === null) return axis({ size: AXIS_HEIGHT, values: (_, ticks) => ticks.map(FORMATS[""]) });
  const zone = BigInt(new Date().getTimezoneOffset() * 60) * 10n ** 9n;
  return axis({
    size: AXIS_HEIGHT,
    space: data.range[1] - data.range[0] < 0.05 ? 120 : 84,
    incrs: TIME_STEPS,
    splits: (_, __, low, high, step) => {
      const first = -Number((BigInt(data.origin) - zone) % BigInt(Math.round(step * 1e9))) / 1e9;
      const ticks = Array.from({ length: Math.ceil((high - first) / step) + 1 }, (_, index) => first + index * step);
      return ticks.filter((tick) => tick >= low && tick <= high);
    },
    values: (_, ticks, __, ___, step) => ticks.map((tick) => timeText(data, tick + 2e-7, step)),
  });
}

function zoom(data, ends) {
  const url = new URL(location.href);
  for (const name of [...url.searchParams.keys()]) if (name.endsWith("page")) url.searchParams.delete(name);
  ends.forEach((end, index) => {
    const value = data.origin === null ? Number(end.toPrecision(8)) : BigInt(data.origin) + BigInt(Math.round(end * 1e9));
    url.searchParams.set(data.parameters[index], value);
  });
  go(url);
}

// What charts and the timeline share: the axis across, and dragging to zoom, which asks the server for finer data.
function options(box, data, height, onCursor) {
  const [low, high] = data.range;
  const margin = low === high ? Math.abs(low) / 10 || 1 : 0;
  return {
    width: box.clientWidth,
    height,
    legend: { show: false },
    scales: { x: { time: false, range: [low - margin, high + margin] } },
    cursor: { y: false, drag: { setScale: false, dist: 5 } },
    hooks: {
      setCursor: [onCursor],
      setSelect: [(plot) => {
        const { left, width } = plot.select;
        if (width >= 5) zoom(data, [left, left + width].map((place) => plot.posToVal(place, "x")));
      }],
    },
  };
}

function tip(lines, plot) {
  const element = document.getElementById("tip");
  element.hidden = !lines.length;
  if (!lines.length) return;
  element.replaceChildren(...lines.map(([text, tone]) => Object.assign(document.createElement("div"), { textContent: text, className: tone ?? "" })));
  const { left, top } = plot.over.getBoundingClientRect();
  const x = Math.min(left + plot.cursor.left + 14, innerWidth - element.offsetWidth - 8);
  const y = Math.min(top + plot.cursor.top + 16, innerHeight - element.offsetHeight - 8);
  element.style.translate = `${Math.max(x, 0)}px ${y}px`;
}

function drawChart(box, data) {
  const format = FORMATS[data.unit];
  const table = uPlot.join(data.lines.map(({ x, y }) => [x, y]));
  const shared = options(box, data, 160, (plot) => {
    const index = plot.cursor.left < 0 ? null : plot.cursor.idx;
    if (index === null) return tip([], plot);
    const x = table[0][index];
    const values = data.lines.map((line, place) => [line, table[place + 1][index]]).filter(([, y]) => typeof y === "number");
    const heading = data.origin === null ? FORMATS[""](x) : timeText(data, x, Math.min((data.range[1] - data.range[0]) / 100, 1) || 1);
    tip([[heading], ...values.slice(0, 12).map(([line, y]) => [`${line.name}: ${format(y)}`, `key ${line.tone}`])], plot);
  });
  const range = (_, least, most) => {
    if (least >= 0 && (data.origin !== null || least < most / 2)) return [0, most > 0 ? most * 1.08 : 1];
    return uPlot.rangeNum(least, most, 0.1, true);
  };
  const series = data.lines.map(({ tone, x }) => ({
    stroke: colourOf(tone),
    width: tone === "quiet" ? 1 : 1.75,
    dash: tone === "quiet" && data.step ? [4, 4] : [],
    fill: data.filled && tone !== "quiet" ? colourOf(tone).replace("rgb(", "rgba(").replace(")", ", 0.13)") : undefined,
    paths: data.step ? uPlot.paths.stepped({ align: 1 }) : undefined,
    points: { show: x.length === 1 || (!data.step && x.length < 25 && data.lines.length < 4), size: 5 },
  }));
  const up = axis({ size: data.unit ? 62 : 46, space: 28, values: (_, ticks) => ticks.map(format) });
  const across = acrossAxis(data);
  const isWhole = (name) => data.lines.every((line) => line[name].every((value) => Number.isInteger(value) && Math.abs(value) < 1e15));
  if (data.unit === "bytes") up.incrs = BYTE_STEPS;
  else if (isWhole("y")) up.incrs = WHOLE_STEPS;
  if (data.origin === null && isWhole("x")) across.incrs = WHOLE_STEPS;
  return new uPlot({
    ...shared, padding: [8, 26, 0, 0], scales: { ...shared.scales, y: { range } }, series: [{}, ...series],
    axes: [across, up],
  }, table, box);
}

function drawTimeline(box, data) {
  const tones = new Map([...new Set([...data.bars.map((bar) => bar[3]), "rule"])].map((tone) => [tone, colourOf(tone)]));
  const edges = (plot, [, start, end]) => {
    const [left, right] = [start, end].map((time) => Math.min(Math.max(plot.valToPos(time, "x"), -2), plot.over.clientWidth + 2));
    return [left, Math.max(right, left + 2)];
  };
  const under = (plot) => {
    const { left, top } = plot.cursor;
    const near = data.bars.filter((bar) => left >= 0 && bar[0] === Math.floor(top / TRACK_HEIGHT));
    const within = (slack) => near.findLast((bar) => {
      const [from, to] = edges(plot, bar);
      return left >= from - slack && left <= to + slack;
    });
    return within(0) ?? within(3);
  };
  const shared = options(box, data, data.tracks * TRACK_HEIGHT + AXIS_HEIGHT, (plot) => {
    const bar = under(plot);
    plot.over.style.cursor = bar ? "pointer" : "crosshair";
    if (!bar) return tip([], plot);
    const [, start, end, tone, label, ending, count] = bar;
    const name = data.legend[label][0];
    const heading = count > 1 ? `${count.toLocaleString()} attempts, such as ${name}` : name;
    tip([[heading, `key ${tone}`], [`${ending}, ${count > 1 ? "within" : "ran for"} ${inSeconds(end - start)}`]], plot);
  });
  shared.hooks.draw = [(plot) => {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.setTransform(uPlot.pxRatio, 0, 0, uPlot.pxRatio, bbox.left, bbox.top);
    ctx.fillStyle = tones.get("rule");
    for (const { top } of data.workers) ctx.fillRect(0, top * TRACK_HEIGHT, plot.over.clientWidth, 1);
    Object.assign(ctx, { font: "11px system-ui, sans-serif", textBaseline: "middle", textAlign: "left" });
    const ink = colourOf("card");
    for (const bar of data.bars) {
      const [left, right] = edges(plot, bar);
      const [top, name] = [bar[0] * TRACK_HEIGHT + 3, data.legend[bar[4]][0]];
      ctx.fillStyle = tones.get(bar[3]);
      ctx.fillRect(left, top, right - left - (right - left > 4 && bar[6] === 1 ? 1 : 0), TRACK_HEIGHT - 5);
      ctx.fillStyle = ink;
      if (right - left > 30 && ctx.measureText(name).width < right - left - 10) ctx.fillText(name, Math.max(left, 0) + 5, top + 9);
    }
    ctx.restore();
  }];
  const plot = new uPlot({
    ...shared, padding: [0, 0, 0, 0], scales: { ...shared.scales, y: { range: [0, 1] } }, series: [{}, { show: false }],
    axes: [{ ...acrossAxis(data), side: 0 }, { show: false }],
  }, [data.range, [0, 0]], box);
  box.parentElement.querySelectorAll(".workers > *").forEach((row, index) => {
    row.style.height = `${data.workers[index].tracks * TRACK_HEIGHT}px`;
  });
  plot.over.addEventListener("click", () => {
    const bar = under(plot);
    if (!bar || plot.select.width >= 5) return;
    const [, start, end, , , , , task] = bar;
    if (task) location.assign(box.dataset.tasks + encodeURIComponent(task));
    else zoom(data, [start - (end - start) / 2, end + (end - start) / 2]);
  });
  return plot;
}

const resizing = new ResizeObserver((changes) => {
  for (const { target } of changes) {
    const plot = plots.get(target);
    if (plot && target.clientWidth && plot.width !== target.clientWidth) plot.setSize({ width: target.clientWidth, height: plot.height });
  }
});

function drawCharts(again = false) {
  for (const [box, plot] of plots) {
    if (box.isConnected && !again) continue;
    plot.destroy();
    plots.delete(box);
    resizing.unobserve(box);
    document.getElementById("tip").hidden = true;
  }
  for (const box of document.querySelectorAll("[data-plot]:empty")) {
    const data = JSON.parse(box.dataset.plot);
    plots.set(box, (data.bars ? drawTimeline : drawChart)(box, data));
    resizing.observe(box);
  }
}

// The timeline's keys are those of its links.
addEventListener("keydown", (event) => {
  const names = { w: "Zoom in", "+": "Zoom in", s: "Zoom out", "-": "Zoom out", a: "Earlier", d: "Later", 0: "Show all" };
  const timeline = document.querySelector(".timeline");
  if (!timeline || event.target.matches?.("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key.startsWith("Arrow") && !event.target.matches?.(".gantt")) return;
  const name = names[{ ArrowLeft: "a", ArrowRight: "d" }[event.key] ?? event.key];
  [...timeline.querySelectorAll("footer a")].find((link) => link.textContent === name)?.click();
});
