// Adds to the server's pages: following the cluster, changing the view without a reload, the time zone and the theme.
"use strict";

const root = document.documentElement;
const SHORTEST_PAUSE = 1500;
const LONGEST_PAUSE = 30000;
// A page that costs the head much CPU time is asked for less often, so that it takes little from the cluster's work.
const REST_PER_CPU_MILLISECOND = 30;
const PULSE_PAUSE = 2000;
const PULSE_PATIENCE = 8000;
const FOCUSABLE = "a, button, input:not([type=hidden]), select, textarea, summary, [tabindex]";

const sources = new WeakMap();
const state = { paused: false, offline: false, failed: false, request: null, due: 0, drawn: new Date(), pointedAt: 0 };

if (localStorage.theme) root.dataset.theme = localStorage.theme;

// The cookie has taken over, and an address without the token is safe to share.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

const padded = (number, digits = 2) => String(number).padStart(digits, "0");
const clockOf = (time) => [time.getHours(), time.getMinutes(), time.getSeconds()].map((n) => padded(n)).join(":");
const dayOf = (time) => `${time.getFullYear()}-${padded(time.getMonth() + 1)}-${padded(time.getDate())}`;
const isLive = () => document.querySelector("main[data-live]") !== null;

function prepare(block) {
  sources.set(block, block.outerHTML);
  for (const element of block.querySelectorAll("time[data-ms]")) {
    const time = new Date(Number(element.dataset.ms));
    element.textContent = dayOf(time) === dayOf(new Date())
      ? `${clockOf(time)}.${padded(time.getMilliseconds(), 3)}`
      : `${dayOf(time)} ${clockOf(time)}`;
  }
}

function readerIsBusy() {
  const edited = [...document.querySelectorAll("main :is(input, textarea)")].some((it) => it.value !== it.defaultValue);
  return state.paused || edited || document.activeElement?.matches("main select") || !getSelection().isCollapsed;
}

function showPulse() {
  const pulse = document.getElementById("pulse");
  if (!pulse) return;
  const lost = state.offline || state.failed;
  const resting = readerIsBusy() || !document.querySelector("main[data-refreshes]");
  pulse.dataset.state = pulse.textContent = lost ? "offline" : !isLive() ? "ended" : resting ? "paused" : "live";
  const notice = document.getElementById("offline");
  notice.hidden = !lost;
  notice.querySelector("time").textContent = clockOf(state.drawn);
}

// Only blocks that differ are replaced, and the reader keeps the focus, the scrolling and what was unfolded.
function replaceBlock(old, fresh) {
  if (old && sources.get(old) === fresh.outerHTML) return;
  prepare(fresh);
  if (!old) return document.querySelector("main").append(fresh);
  const before = [...old.querySelectorAll(FOCUSABLE)];
  const focused = before.find((each) => each === document.activeElement);
  const scrolled = [...old.querySelectorAll("pre, .scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  for (const { id, open } of old.querySelectorAll("details[id]")) fresh.querySelector(`#${id}`)?.toggleAttribute("open", open);
  old.replaceWith(fresh);
  fresh.querySelectorAll("pre, .scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  if (!focused) return;
  const after = [...fresh.querySelectorAll(FOCUSABLE)];
  const alike = after.filter((each) => each.tagName === focused.tagName && each.textContent === focused.textContent);
  const next = alike.length === 1 ? alike[0] : after[Math.min(before.indexOf(focused), after.length - 1)];
  next?.focus({ preventScroll: true });
  if (typeof focused.selectionStart === "number") next?.setSelectionRange?.(focused.selectionStart, focused.selectionEnd);
}

function show(page) {
  const [main, fresh] = [document, page].map((each) => each.querySelector("main"));
  const [old, blocks] = [[...main.children], [...fresh.children]];
  blocks.forEach((block, index) => replaceBlock(old[index], block));
  old.slice(blocks.length).forEach((block) => block.remove());
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  const [menu, freshMenu] = [document, page].map((each) => each.getElementById("menu"));
  if (menu.childElementCount !== freshMenu.childElementCount) menu.replaceWith(freshMenu);
  document.title = page.title;
  state.drawn = new Date();
  drawCharts();
}

async function load(asked) {
  state.request?.abort();
  const request = (state.request = new AbortController());
  document.querySelector("main").ariaBusy = asked;
  let cost = 0;
  try {
    const response = await fetch(location.href, { signal: request.signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    cost = Number(response.headers.get("server-timing")?.match(/cpu;dur=(\d+)/)?.[1] ?? 0);
    state.failed = !page.querySelector("main");
    if (!state.failed && (asked || !readerIsBusy())) show(page);
  } catch {
    if (request.signal.aborted) return;
    state.failed = true;
  }
  document.querySelector("main").ariaBusy = false;
  state.request = null;
  state.due = performance.now() + Math.min(Math.max(SHORTEST_PAUSE, cost * REST_PER_CPU_MILLISECOND), LONGEST_PAUSE);
  showPulse();
}

// Shows another view of this page. The address holds all of the view, so Back and a pasted link bring it again.
function go(url) {
  if (String(url) !== location.href) history.pushState(null, "", url);
  load(true);
}

function follow() {
  const wanted = state.failed || (isLive() && document.querySelector("main[data-refreshes]"));
  const pointing = performance.now() - state.pointedAt < SHORTEST_PAUSE || document.querySelector("[data-plot]:active");
  if (wanted && !state.request && performance.now() > state.due && !document.hidden && !pointing && !readerIsBusy()) load(false);
  showPulse();
}

// Asked apart from the page, so that a slow or paused page still shows when the server or the cluster has gone.
async function takePulse() {
  if (!document.hidden) {
    const url = document.getElementById("pulse").dataset.url;
    const answer = await fetch(url, { signal: AbortSignal.timeout(PULSE_PATIENCE) }).then((it) => it.text()).catch(() => "");
    state.offline = !["live", "ended"].includes(answer);
    if (answer === "ended" && isLive()) {
      document.querySelector("main").removeAttribute("data-live");
      if (document.querySelector("main[data-refreshes]") && !readerIsBusy()) load(false);
    }
    showPulse();
  }
  if (isLive()) setTimeout(takePulse, PULSE_PAUSE);
}

function switchTheme() {
  const current = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = localStorage.theme = current === "dark" ? "light" : "dark";
  drawCharts(true);
}

addEventListener("click", (event) => {
  const link = event.target.closest?.("main a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || link.pathname !== location.pathname) return;
  event.preventDefault();
  go(link.href);
});

addEventListener("submit", (event) => {
  if (!event.target.closest("main")) return;
  event.preventDefault();
  const url = new URL(location.href);
  url.search = new URLSearchParams([...new FormData(event.target)].filter(([, value]) => value));
  go(url);
});

addEventListener("change", (event) => event.target.matches("main select") && event.target.form.requestSubmit());

addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  if (event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.querySelector("header input").focus();
  }
});

addEventListener("pointermove", (event) => event.target.closest?.("[data-plot]") && (state.pointedAt = performance.now()));

addEventListener("popstate", () => load(true));

addEventListener("DOMContentLoaded", () => {
  [...document.querySelector("main").children].forEach(prepare);
  drawCharts();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(true));
  document.getElementById("theme").addEventListener("click", switchTheme);
  document.getElementById("pulse")?.addEventListener("click", () => {
    if (!document.querySelector("main[data-refreshes]")) return load(true);
    state.paused = !state.paused;
    showPulse();
  });
  state.due = performance.now() + SHORTEST_PAUSE;
  setInterval(follow, 250);
  showPulse();
  if (isLive()) setTimeout(takePulse, PULSE_PAUSE);
});
