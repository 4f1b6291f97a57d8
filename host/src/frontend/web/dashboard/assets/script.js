// @ts-check

import { decide, followedRuns, updateCards } from "./cards.js";
import { merge, setText } from "./merge.js";

const POLL_MS = { running: 200, waiting: 1000 };
const PATIENCE_MS = 15_000;

/** A page marks with `data-live` that it can change. With an address, that says when it has. */
async function follow() {
  const live = document.querySelector("[data-live]");
  if (!(live instanceof HTMLElement)) return;
  const contact = document.getElementById("contact");
  try {
    const pulse = live.dataset.live ? await (await get(live.dataset.live)).json() : null;
    if (!pulse || pulse.version !== live.dataset.version) await refresh();
    else for (const id of ["time", "draft"]) showText(id, pulse[id]);
    contact?.replaceChildren();
  } catch {
    const warning = "No contact with the dashboard, so this page may be out of date. Trying again.";
    if (contact && !contact.textContent) contact.textContent = warning;
  }
  const isRunning = !contact?.textContent && document.querySelector(".state.running");
  setTimeout(follow, isRunning ? POLL_MS.running : POLL_MS.waiting);
}

/** @param {string | URL} address */
async function get(address) {
  const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply;
}

let refreshes = 0;

async function refresh() {
  const [address, number] = [new URL(location.href), ++refreshes];
  if (document.querySelector("[data-live='']"))
    address.searchParams.set("shown", followedRuns().join());
  const fresh = new DOMParser().parseFromString(await (await get(address)).text(), "text/html");
  // A sign-in proxy may have sent its own page.
  if (!fresh.getElementById("contact")) throw new Error("the page is not the dashboard's");
  if (number !== refreshes) return;
  updateCards(fresh);
  merge(document.body, fresh.body);
}

/**
 * @param {string} id
 * @param {string} text
 */
function showText(id, text) {
  const element = document.getElementById(id);
  if (element?.firstChild instanceof Text) setText(element.firstChild, text);
  else if (text) element?.append(text);
}

/** @param {SubmitEvent} event */
async function submit(event) {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  if (form.matches("#cards > form")) {
    event.preventDefault();
    await decide(form, event.submitter);
    await refresh().catch(() => undefined);
  } else if (sent.has(form)) {
    event.preventDefault();
  } else {
    sent.add(form);
  }
}

/** The forms that are on their way, so that a double click sends none twice. */
const sent = new Set();

/**
 * A chart is one stop for Tab, and the arrow keys move between its bars.
 * @param {KeyboardEvent} event
 */
function moveBetweenBars(event) {
  const bar = event.target;
  if (!(bar instanceof SVGAElement)) return;
  const next = { ArrowLeft: bar.previousElementSibling, ArrowRight: bar.nextElementSibling }[
    event.key
  ];
  if (next instanceof SVGAElement) next.focus();
}

document.addEventListener("keydown", moveBetweenBars);
document.addEventListener("submit", submit);
// After Back, a browser may show what was typed, beside a list that was made without it.
window.addEventListener("pageshow", () => {
  sent.clear();
  for (const form of document.forms) if (form.role === "search") form.reset();
});
setTimeout(follow, POLL_MS.running);
