// @ts-check
// Brings a page up to date in place, so that typed text, focus and a selection stay.

/**
 * What is marked `data-kept` is the reader's, and the cards have rules of their own.
 * @param {Node} old
 * @param {Node} fresh
 */
export function merge(old, fresh) {
  if (old instanceof CharacterData && fresh instanceof CharacterData) {
    setText(old, fresh.data);
  } else if (old instanceof Element && fresh instanceof Element) {
    if (old.matches("[data-kept], #cards, template") || old.isEqualNode(fresh)) return;
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    mergeChildren(old, fresh);
  }
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
export function mergeChildren(old, fresh) {
  let place = old.firstChild;
  for (const child of Array.from(fresh.childNodes)) {
    const twin = twinOf(child, place);
    if (!twin) {
      old.insertBefore(child, place);
      continue;
    }
    removeUpTo(place, twin);
    merge(twin, child);
    place = twin.nextSibling;
  }
  removeUpTo(place, null);
}

/**
 * @param {CharacterData} node
 * @param {string} text
 */
export function setText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

/**
 * An element with an id is looked for anywhere from `place` on, and any other node only up to the next id.
 * @param {Node} fresh
 * @param {ChildNode | null} place
 */
function twinOf(fresh, place) {
  const idOf = (/** @type {Node} */ node) => (node instanceof Element ? node.id : "");
  for (let node = place; node; node = node.nextSibling) {
    if (node.nodeName === fresh.nodeName && idOf(node) === idOf(fresh)) return node;
    if (!idOf(fresh) && (idOf(node) || !(fresh instanceof Element))) break;
  }
  return null;
}

/**
 * @param {ChildNode | null} node
 * @param {ChildNode | null} end
 */
function removeUpTo(node, end) {
  while (node && node !== end) {
    const gone = node;
    node = node.nextSibling;
    gone.remove();
  }
}
