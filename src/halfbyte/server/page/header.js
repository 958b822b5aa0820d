// Shows the model's name, and the choice of its adapters.

import { $, element, isOutdated, showText } from "./dom.js";
import { current, save } from "./library.js";
import { server } from "./server.js";
import { settings } from "./texts.js";
import { addView } from "./views.js";

addView(() => {
  const model = server.error ? null : server.model;
  showText($("model"), model?.id ?? (server.error ? "Not connected" : "Connecting…"));
  showText($("context"), model?.max_model_len && `· ${model.max_model_len.toLocaleString()} tokens of context`);

  // A chat's adapter is listed even if the server has lost it, so that none is swapped in silently.
  const names = [...new Set([...server.adapters, current.adapter])].filter(Boolean);
  if (isOutdated($("adapter"), names)) {
    const options = names.map((value) => element("option", { value }, value));
    $("adapter").replaceChildren(element("option", { value: "" }, "No adapter"), ...options);
  }
  if ($("adapter").value !== current.adapter) $("adapter").value = current.adapter;
  $("adapter").hidden = !names.length;
});

$("adapter").onchange = () => {
  current.adapter = $("adapter").value;
  current.problem = null;
  settings.set("adapter", current.adapter); // for new chats
  save(current);
};
