// @ts-check
"use strict";

const POLL_MS = 700;

/** Follows a run that can still change, and keeps what the reader has opened or focused. */
async function follow() {
  const live = document.querySelector("[data-live]");
  if (!(live instanceof HTMLElement)) return;
  try {
    const version = await fetch(live.dataset.live ?? "");
    if (!version.ok) return;
    if ((await version.text()) !== live.dataset.version) await refresh();
  } catch {
    // The server may be busy or gone. The page stays as it is.
  }
  setTimeout(follow, POLL_MS);
}

async function refresh() {
  const html = await (await fetch(location.href)).text();
  const fresh = new DOMParser().parseFromString(html, "text/html");
  for (const { id } of document.querySelectorAll("details[open]")) {
    fresh.getElementById(id)?.setAttribute("open", "");
  }
  const focused = document.activeElement;
  document.body.replaceChildren(...fresh.body.children);
  if (focused) successorOf(focused)?.focus({ preventScroll: true });
}

/**
 * Never a button: the new one may decide on a call that the reader has not seen.
 * @param {Element} old
 */
function successorOf(old) {
  const row = old.closest("details");
  if (row) return document.getElementById(row.id)?.querySelector("summary");
  return [...document.links].findLast((link) => link.isEqualNode(old));
}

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
setTimeout(follow, POLL_MS);
