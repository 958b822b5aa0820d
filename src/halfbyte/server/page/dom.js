// Builds and updates elements. Strings only ever become text nodes or attributes' values.

export const $ = (id) => document.getElementById(id);

const isGiven = (value) => value !== false && value !== null && value !== undefined;

/** Returns a new element. Attributes and children that are false or missing are left out. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => isGiven(child) && child !== ""));
  return node;
}

/** Returns a button whose clicks `onAction` passes on. */
export const button = (action, attributes, ...children) =>
  element("button", { type: "button", "data-action": action, ...attributes }, ...children);

/** Calls `actions[name](button)` on a click of any enabled action button inside `parent`. */
export function onAction(parent, actions) {
  parent.addEventListener("click", (event) => {
    const target = event.target.closest("[data-action]:not([aria-disabled=true])");
    if (target) actions[target.dataset.action](target);
  });
}

/** Shows an element with this text, or hides it if there is none. */
export function showText(node, text) {
  node.hidden = !text;
  patchChildren(node, text ? [new Text(text)] : []);
}

const SET_BY_THE_READER = ["open", "data-copied"];

/** Makes `node` look like `wanted` with the fewest changes, so that selection and focus stay. */
export function patch(node, wanted) {
  if (node.nodeName !== wanted.nodeName) {
    node.replaceWith(wanted);
  } else if (node instanceof Text) {
    const [before, after] = [node.data, wanted.data];
    if (before === after) return;
    let same = 0;
    while (before[same] === after[same]) same++;
    node.replaceData(same, before.length, after.slice(same));
  } else {
    for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
      const value = wanted.getAttribute(name);
      if (SET_BY_THE_READER.includes(name) || value === node.getAttribute(name)) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    patchChildren(node, [...wanted.childNodes]);
  }
}

export function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((child, at) => (present[at] ? patch(present[at], child) : parent.append(child)));
  for (const child of present.slice(wanted.length)) child.remove();
}

const drawnFrom = new WeakMap();

/** Says whether `values` differ from those with which this was last called for `node`. */
export function isOutdated(node, values) {
  const last = drawnFrom.get(node);
  drawnFrom.set(node, values);
  return last?.length !== values.length || values.some((value, at) => value !== last[at]);
}

/** Says whether a key press is an Enter that sends. On a touch screen, Enter starts a new line. */
export const sends = (event) =>
  event.key === "Enter" &&
  !event.shiftKey &&
  !event.isComposing &&
  event.keyCode !== 229 && // Safari's only sign that the key ended a composition
  (event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches);
