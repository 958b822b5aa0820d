// Shows what went wrong, with its remedy, and asks for the API key.

import { $, showText } from "./dom.js";
import { current, storageProblem } from "./library.js";
import { refresh, server } from "./server.js";
import { secrets } from "./texts.js";
import { addView } from "./views.js";

function problem() {
  if (server.needsKey) return { text: secrets.get("key") ? "That API key is wrong." : "This server needs its API key." };
  return server.error ? { text: server.error.message } : current.problem;
}

let askedAbout = null;

addView(() => {
  const { text, remedy } = problem() ?? {};
  $("problem").hidden = !text;
  showText($("error"), text);
  showText($("remedy"), remedy?.label);
  showText($("unsaved"), storageProblem());
  $("lock").hidden = !server.needsKey;
  if (server.needsKey && askedAbout !== server.error) {
    askedAbout = server.error;
    $("key").focus();
    $("key").select();
  }
});

$("remedy").onclick = () => current.problem.remedy.run();
$("lock").onsubmit = (event) => {
  event.preventDefault();
  secrets.set("key", $("key").value.trim());
  refresh();
};
