// Draws each <div class="flame" data-flame="JSON">. flame.py makes them. Users' text is only ever set as text.
(() => {
  const seconds = (value) => (value < 1 ? `${(value * 1000).toFixed(0)} ms` : `${value.toFixed(2)} s`);

  function describe(node, whole) {
    const share = ((100 * node.value) / whole).toFixed(1);
    const where = node.place ? ` (${node.place})` : "";
    return `${node.name}${where}: ${seconds(node.value)}, ${share}%. ` +
      `On CPU ${seconds(node.cpu)}, waiting ${seconds(node.waiting)}.`;
  }

  function colour({ data, highlight }) {
    if (highlight) return "#e879f9";
    const lightness = data.origin === "user" ? 66 : 82;
    return `hsl(${data.waiting > data.value / 2 ? 208 : 26}, 85%, ${lightness}%)`;
  }

  function add(parent, tag, properties) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  function draw(box) {
    const root = JSON.parse(box.dataset.flame);
    const bar = add(box, "div", { className: "flame-bar" });
    const search = add(bar, "input", { type: "search", placeholder: "Find a function", ariaLabel: "Find a function" });
    const reset = add(bar, "button", { type: "button", textContent: "Zoom out" });
    add(bar, "span", { textContent: "Orange computes, blue waits. Darker is your own code. Click to zoom." });
    const canvas = add(box, "div", {});
    const chart = d3flame.flamegraph().width(canvas.clientWidth || 960).inverted(true).cellHeight(20)
      .transitionDuration(0).minFrameSize(1).sort(true).setColorMapper(colour)
      .setLabelHandler(({ data }) => describe(data, root.value))
      .setSearchMatch(({ data }, term) => Boolean(term) && `${data.name} ${data.place}`.toLowerCase().includes(term));
    const details = add(box, "p", { className: "flame-details" });
    chart.setDetailsHandler((text) => (details.textContent = text || ""));
    chart.setSearchHandler((found, sum) => (details.textContent = `${((100 * sum) / root.value).toFixed(1)}% matches.`));
    d3flame.select(canvas).datum(root).call(chart);
    search.addEventListener("input", () => (search.value ? chart.search(search.value.toLowerCase()) : chart.clear()));
    reset.addEventListener("click", () => chart.resetZoom());

    // The address ends with the calls that lead to the zoomed one, so Back and a pasted link keep the zoom.
    const hashOf = (node) => `#${encodeURIComponent(node.ancestors().reverse().map(({ data }) => `${data.name} ${data.place}`).join(">"))}`;
    const whole = d3flame.select(canvas).datum();
    let restoring = false;
    const restore = () => {
      restoring = true;
      chart.zoomTo(whole.find((node) => hashOf(node) === location.hash) ?? whole);
      restoring = false;
    };
    chart.onClick((node) => restoring || hashOf(node) === location.hash || history.pushState(null, "", hashOf(node)));
    addEventListener("popstate", () => box.isConnected && restore());
    if (location.hash) restore();
    new ResizeObserver(() => {
      if (canvas.clientWidth && canvas.clientWidth !== chart.width()) {
        canvas.querySelector("svg").setAttribute("width", canvas.clientWidth);
        chart.width(canvas.clientWidth).update();
      }
    }).observe(canvas);
  }

  const drawNew = () => document.querySelectorAll(".flame[data-flame]:empty").forEach(draw);
  new MutationObserver(drawNew).observe(document.documentElement, { childList: true, subtree: true });
  drawNew();
})();
