// Each part of the page draws itself from the state, and whatever changes the state calls `redraw`.

import { $ } from "./dom.js";

const views = [];

export function addView(draw) {
  views.push(draw);
}

export function redraw() {
  const focused = document.activeElement;
  for (const draw of views) draw();
  // Focus that was on something now gone, such as Stop, goes to the message box.
  const isAdrift = [focused, document.body].includes(document.activeElement);
  if (isAdrift && !focused.getClientRects().length) $("prompt").focus();
}
