// The panel of sampling settings and the system prompt.

import { $ } from "./dom.js";
import { settings } from "./texts.js";
import { redraw } from "./views.js";

const form = $("settings");

function show(open) {
  form.hidden = !open;
  $("settings-toggle").ariaExpanded = open;
}

export const systemPrompt = () => form.elements.system.value.trim();

/** Returns the request's fields for the numbers that are filled in. */
export function samplingSettings() {
  const filled = [...form.elements].filter((field) => field.type === "number" && field.value);
  return Object.fromEntries(filled.map((field) => [field.name, field.valueAsNumber]));
}

/** Says whether the settings are valid, and points at the first that is not. */
export function checkSettings() {
  if (!form.checkValidity()) show(true);
  return form.reportValidity();
}

for (const field of form.elements) field.value = settings.get(field.name);
form.oninput = ({ target }) => {
  settings.set(target.name, target.value);
  redraw();
};
form.onkeydown = (event) => {
  if (event.key !== "Escape") return;
  event.preventDefault();
  show(false);
  $("settings-toggle").focus();
};
$("settings-toggle").onclick = () => {
  show(form.hidden);
  if (!form.hidden) form.elements[0].focus();
};
