// Turns an answer into elements, straight from markdown-it's tokens, so that no HTML is ever parsed.
// Where Markdown would swallow characters of code or arithmetic, they stay as they were written.

import { button, element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false, linkify: true });
// These would change "&lt;", hide "[1]: https://...", and take a line of "=" from an equation.
parser.disable(["entity", "reference", "lheading"]);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (text) => text;

// Where a run of * or _ is no emphasis, although CommonMark would take it for that.
const NEVER_EMPHASIS = [
  /__/y, // __init__
  /\*\.[a-z]|(?<=\/)\*(?!\*)|(?<=\/)\*+\//y, // *.py, src/*, src/**/
  /(?<=(["']))\*+\1/y, // "*"
];
const NEVER_OPENS = [
  ...NEVER_EMPHASIS,
  /(?<=[\d\p{sc=Latin}\p{sc=Greek})\]}²³])/uy, // 2**3, (a+b)*(c+d)
  /(?<=\.)\*(?!\*)|\*+[)\]},]/y, // .*x, COUNT(*)
];
const NEVER_CLOSES = [
  ...NEVER_EMPHASIS,
  /[*_]+[\d\p{sc=Latin}\p{sc=Greek}]/uy, // x*y
  /(?<=[([{])/y, // f(*(a))
];

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const isHere = (pattern) => matchAt(pattern, this.src, start);
    run.can_open &&= !NEVER_OPENS.some(isHere);
    run.can_close &&= !NEVER_CLOSES.some(isHere);
    return run;
  }
};

// LaTeX, and a backslash before anything but Markdown's own marks, as in a path or a regex.
const VERBATIM = /\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$|\\\\|\\(?![*_`|#~<>])/sy;

parser.inline.ruler.before("escape", "verbatim", (state, silent) => {
  const text = matchAt(VERBATIM, state.src, state.pos)?.[0];
  if (!text || state.pos + text.length > state.posMax) return false;
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
});

// A row with more cells than the header, as with |x| in one, would lose its end.
parser.core.ruler.after("block", "whole_rows", ({ src, tokens }) => {
  const lines = src.split("\n");
  let cells, count;
  tokens.forEach((token, at) => {
    if (token.type === "tr_open") {
      cells = lines[token.map[0]].replace(/^[\s>]*\|?|\|\s*$/g, "").split(/(?<!\\)\|/);
      count = 0;
    } else if (token.type === "td_open") {
      count++;
    } else if (token.type === "tr_close" && count && cells.length > count) {
      tokens[at - 2].content = cells.slice(count - 1).join("|").trim();
    }
  });
});

const link = (href, ...text) =>
  element("a", { href, target: "_blank", rel: "noopener noreferrer" }, ...text);

function codeBlock({ info, content }) {
  // After "```sh ls -l" and a closing fence, the command is where the language belongs.
  const [, language, command] = (!content && info.match(/^\s*(\S+)\s+(.+)/)) || [null, info, content];
  return element("figure", {},
    element("figcaption", {},
      element("span", {}, language.trim()),
      button("copyCode", { "aria-label": "Copy code" }, "Copy")),
    element("pre", {}, command.replace(/\n$/, "")));
}

// The tokens that need more than their own tag.
const NODES = {
  text: (token) => token.content,
  softbreak: () => "\n",
  hardbreak: () => "\n",
  code_inline: (token) => element("code", {}, token.content),
  code_block: codeBlock,
  fence: codeBlock,
  link_open: (token) => link(token.attrGet("href")),
  image: (token) => link(token.attrGet("src"), token.content || token.attrGet("src")),
  list_item_open: (token) => element("li", { value: token.info || null }),
  th_open: tableCell,
  td_open: tableCell,
};

function tableCell(token) {
  return element(token.tag, { "data-align": token.attrGet("style")?.replace("text-align:", "") });
}

function appendTokens(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    if (token.nesting < 0) {
      open.pop();
    } else if (token.type === "inline") {
      appendTokens(open.at(-1), token.children);
    } else {
      const node = NODES[token.type]?.(token) ?? element(token.tag);
      open.at(-1).append(token.tag === "table" ? element("div", { class: "table" }, node) : node);
      if (token.nesting > 0) open.push(node);
    }
  }
}

export function formatted(text) {
  const root = element("div", { class: "text", dir: "auto" });
  appendTokens(root, parser.parse(text, {}));
  root.normalize();
  return root;
}
