// Follows a growing answer, unless the reader has scrolled up, selected text or unfolded a thought.

import { $ } from "./dom.js";

const view = $("scroller");
const SLACK_PX = 4;
let following = true;
let lastTop = 0;

const distanceToEnd = () => view.scrollHeight - view.scrollTop - view.clientHeight;

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && view.contains(selection.anchorNode);
}

function showLatestButton() {
  $("latest").hidden = following || distanceToEnd() < 10 * SLACK_PX;
}

export function scrollToEnd() {
  following = true;
  view.scrollTop = view.scrollHeight;
  lastTop = view.scrollTop;
  showLatestButton();
}

function noticeScrolling() {
  if (distanceToEnd() < SLACK_PX) following ||= view.scrollTop > lastTop;
  else if (view.scrollTop < lastTop) following = false;
  lastTop = view.scrollTop;
  showLatestButton();
}

const sizes = new ResizeObserver(() => {
  if (isSelecting()) following = false;
  noticeScrolling();
  if (following) scrollToEnd();
});
sizes.observe(view);
sizes.observe($("turns"));

view.onscroll = noticeScrolling;
view.addEventListener("click", ({ target }) => {
  if (target.closest("summary, [data-action=edit], [data-action=version]")) following = false;
});
$("latest").onclick = () => {
  getSelection().removeAllRanges();
  scrollToEnd();
  view.focus();
};
