// Pages are whole without this file. It adds refreshing, the reader's time zone, the theme and zooming.
"use strict";

const root = document.documentElement;
const SHORTEST_PAUSE = 1500;
// Drawing a page takes time from the process that stores events, so a slow page is asked for less often.
const REST_PER_MILLISECOND = 8;
let paused = false;
let drag = null;

if (localStorage.theme) root.dataset.theme = localStorage.theme;

// The cookie has taken over, and an address without the token is safe to share.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

function localize(part) {
  const today = new Date().toDateString();
  const padded = (number, digits = 2) => String(number).padStart(digits, "0");
  for (const element of part.querySelectorAll("[data-ms]")) {
    const time = new Date(Number(element.dataset.ms));
    const clock = [time.getHours(), time.getMinutes(), time.getSeconds()].map((n) => padded(n)).join(":");
    const day = `${time.getFullYear()}-${padded(time.getMonth() + 1)}-${padded(time.getDate())}`;
    if (element.tagName !== "TIME") element.textContent = clock;
    else if (time.toDateString() !== today) element.textContent = `${day} ${clock}`;
    else element.textContent = `${clock}.${padded(time.getMilliseconds(), 3)}`;
  }
}

function showPulse(state) {
  const pulse = document.getElementById("pulse");
  pulse.dataset.state = pulse.textContent = state;
}

function readerIsBusy() {
  const edited = [...document.querySelectorAll("main input")].some((input) => input.value !== input.defaultValue);
  const typing = document.activeElement?.matches("main input, main select");
  return paused || document.hidden || drag || edited || typing || !getSelection().isCollapsed;
}

function replaceMain(page) {
  const [old, fresh] = [document, page].map((each) => each.querySelector("main"));
  const scrolled = [...old.querySelectorAll("pre, .scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  for (const details of old.querySelectorAll("details[open]")) page.getElementById(details.id)?.setAttribute("open", "");
  localize(fresh);
  old.replaceWith(fresh);
  fresh.querySelectorAll("pre, .scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  document.getElementById("menu").replaceWith(page.getElementById("menu"));
  showPulse(fresh.hasAttribute("data-live") ? "live" : "ended");
}

async function refresh() {
  const began = performance.now();
  if (!readerIsBusy()) {
    try {
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!page.querySelector("main")) showPulse("offline");
      else if (!readerIsBusy()) replaceMain(page);
    } catch {
      showPulse("offline");
    }
  }
  if (document.querySelector("main[data-live]")) {
    setTimeout(refresh, Math.max(SHORTEST_PAUSE, (performance.now() - began) * REST_PER_MILLISECOND));
  }
}

function switchTheme() {
  const current = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = localStorage.theme = current === "dark" ? "light" : "dark";
}

function togglePause() {
  if (!document.querySelector("main[data-live]")) return;
  paused = !paused;
  showPulse(paused ? "paused" : "live");
}

addEventListener("pointerdown", (event) => {
  const row = event.target.closest?.(".gantt svg");
  if (!row || event.button !== 0) return;
  event.preventDefault();
  const gantt = row.closest(".gantt");
  const band = gantt.appendChild(Object.assign(document.createElement("div"), { className: "selection" }));
  drag = { gantt, band, box: row.getBoundingClientRect(), from: event.clientX };
});

addEventListener("pointermove", (event) => {
  if (!drag) return;
  drag.band.style.left = `${Math.min(drag.from, event.clientX) - drag.gantt.getBoundingClientRect().left}px`;
  drag.band.style.width = `${Math.abs(event.clientX - drag.from)}px`;
});

addEventListener("pointerup", (event) => {
  if (!drag) return;
  const { gantt, band, box, from } = drag;
  drag = null;
  band.remove();
  if (Math.abs(event.clientX - from) < 5) return;
  const target = new URL(location.href);
  [from, event.clientX].sort((a, b) => a - b).forEach((x, index) => {
    const share = Math.min(Math.max((x - box.left) / box.width, 0), 1);
    const time = BigInt(gantt.dataset.start) + BigInt(Math.round(share * gantt.dataset.span));
    target.searchParams.set(["from", "to"][index], time);
  });
  location.assign(target);
});

addEventListener("DOMContentLoaded", () => {
  localize(document);
  document.getElementById("theme").addEventListener("click", switchTheme);
  document.getElementById("pulse")?.addEventListener("click", togglePause);
  if (document.querySelector("main[data-live]")) setTimeout(refresh, SHORTEST_PAUSE);
});
