// @ts-check
// The cards that people decide on. None ever moves, changes its height or goes, and new ones come last.

import { mergeChildren } from "./merge.js";

/** How long a card that is new or has changed takes no decision. */
const READING_MS = 1000;

/** The runs that may have more to say about their cards. */
export function followedRuns() {
  const cards = document.querySelectorAll("#cards > [data-run]:not([data-final])");
  return [...new Set([...cards].map((card) => card.getAttribute("data-run")))];
}

/** @param {Document} fresh */
export function updateCards(fresh) {
  for (const card of fresh.querySelectorAll("#cards > form")) {
    const shown = document.getElementById(card.id);
    if (shown) updateParts(shown, card);
    else pause(document.getElementById("cards")?.appendChild(card));
  }
  const outcomes = fresh.querySelector("template#outcomes");
  if (!(outcomes instanceof HTMLTemplateElement)) return;
  for (const outcome of outcomes.content.querySelectorAll("[data-card]")) {
    const card = document.getElementById(outcome.getAttribute("data-card") ?? "");
    if (card && !card.hasAttribute("data-final")) tell(card, outcome);
  }
}

/**
 * Sends a card's form, and stays on the page.
 * @param {HTMLFormElement} card
 * @param {HTMLElement | null} button
 */
export async function decide(card, button) {
  if (card.matches("[data-settled]") || button?.ariaDisabled === "true") return;
  const body = new URLSearchParams({ stay: "yes" });
  new FormData(card, button).forEach((value, name) => body.append(name, String(value)));
  const release = holdButtons(card);
  try {
    const reply = await fetch(card.getAttribute("action") ?? "", { method: "POST", body });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const outcome = page.querySelector("[data-card], [role=alert]");
    if (!outcome) throw new Error("the reply is not the dashboard's");
    if (!card.hasAttribute("data-final")) tell(card, outcome);
  } catch {
    tell(
      card,
      note("No reply came, so this may or may not have been done. It is safe to try again."),
    );
  }
  release();
}

/**
 * @param {Element} card
 * @param {Element} fresh
 */
function updateParts(card, fresh) {
  for (const part of card.querySelectorAll("[data-part]")) {
    const name = part.getAttribute("data-part");
    const next = fresh.querySelector(`[data-part="${name}"]`);
    if (!(part instanceof HTMLElement) || !next || next.textContent === part.textContent) continue;
    if (card.hasAttribute("data-settled")) continue;
    const turns = part.querySelectorAll(".said.user").length;
    keepHeight(part);
    mergeChildren(part, next);
    pause(card);
    if (part.querySelectorAll(".said.user").length > turns) {
      part.scrollTop = part.scrollHeight;
      tell(card, note("The user has said more since. Read it before you decide."));
    } else if (name === "call") {
      tell(card, note("What is said of this call has changed. Read it again before you decide."));
    }
  }
}

/**
 * @param {Element} card
 * @param {Element} outcome
 */
function tell(card, outcome) {
  const place = card.querySelector(".outcome");
  if (!(place instanceof HTMLElement)) return;
  keepHeight(place);
  const fresh = document.createElement("div");
  fresh.append(outcome);
  mergeChildren(place, fresh);
  if (!outcome.hasAttribute("data-settled")) return;
  if (card.querySelector("button:focus")) place.focus({ preventScroll: true });
  card.toggleAttribute("data-settled", true);
  card.toggleAttribute("data-final", outcome.hasAttribute("data-final"));
}

/**
 * What it gains from now on scrolls inside it.
 * @param {HTMLElement} element
 */
function keepHeight(element) {
  element.style.height = `${element.getBoundingClientRect().height}px`;
  element.style.overflowY = "auto";
  element.tabIndex = 0;
}

/** @param {Element | undefined} card */
function pause(card) {
  if (card) setTimeout(holdButtons(card), READING_MS);
}

/** @type {WeakMap<Element, number>} */
const holds = new WeakMap();

/**
 * Returns what releases them. A button that is really disabled would lose the focus.
 * @param {Element} card
 */
function holdButtons(card) {
  const count = (/** @type {number} */ change) => {
    const held = (holds.get(card) ?? 0) + change;
    holds.set(card, held);
    card.querySelectorAll("button").forEach((it) => (it.ariaDisabled = held > 0 ? "true" : null));
  };
  count(1);
  return () => count(-1);
}

/** @param {string} text */
function note(text) {
  return Object.assign(document.createElement("p"), { textContent: text });
}
