// Sends a chat's messages and streams the answers into it, whether or not that chat is shown.

import { call, events } from "./api.js";
import { save } from "./library.js";
import { completionBody, startThatFits } from "./requests.js";
import { refresh, server } from "./server.js";
import { checkSettings } from "./settings.js";
import { drafts } from "./texts.js";
import { redraw } from "./views.js";

// Drawing and saving take processor time from a model on the same machine.
const drawMs = (answer) => 50 + answer.content.length / 100;
const SAVE_MS = 1000;

const BURST_MS = 100;

const canAsk = (chat) => !chat.running && checkSettings();

/** Sends the draft. If nothing comes of it, it is handed back. */
export async function send(chat, shorten = false) {
  await chat.ready;
  const { id, leaf, attachments: images } = chat;
  const draft = drafts.get(id);
  if (!(draft.trim() || images.length) || !canAsk(chat)) return;
  const question = chat.add({ role: "user", parent: leaf, content: trimmed(draft), images });
  chat.attachments = [];
  drafts.values.delete(id); // its stored copy stays until the chat has the message
  save(chat).then(() => drafts.set(id, drafts.get(id)));
  await ask(chat, question, shorten, {
    retry: (shorter) => send(chat, shorter),
    undo() {
      chat.messages.pop();
      chat.leaf = leaf;
      chat.attachments = [...images, ...chat.attachments];
      drafts.set(chat.id, [draft, drafts.get(chat.id)].filter(Boolean).join("\n"));
    },
  });
}

/** Adds another version of a user's message, and answers it. Returns false if it cannot now. */
export function edit(chat, index, text) {
  const message = { ...chat.messages[index], content: trimmed(text) };
  if (!(message.content || message.images.length) || !canAsk(chat)) return false;
  const question = chat.add(message);
  if (chat.start === index) chat.start = question;
  ask(chat, question, false);
  return true;
}

/** Adds an answer to a user's message, beside any that it has. */
export function regenerate(chat, question, shorten = false) {
  if (canAsk(chat)) ask(chat, question, shorten);
}

// The first line keeps its indentation, as pasted code needs.
const trimmed = (text) => text.replace(/^\s*\n/, "").trimEnd();

async function ask(chat, question, shorten, { retry, undo } = {}) {
  const { leaf, start, adapter } = chat;
  const answer = {
    role: "assistant", parent: question, content: "", reasoning: "", adapter,
    ending: "unfinished", tokens: 0, rate: 0, wait: 0,
  };
  chat.add(answer);
  chat.problem = null;
  const { signal } = (chat.running = new AbortController());
  save(chat);
  const saving = setInterval(() => save(chat), SAVE_MS);
  let failure = null;
  try {
    if (await refresh(signal)) {
      checkAdapter(chat);
      if (shorten) chat.start = await startThatFits(chat, question, signal);
      await stream(completionBody(chat, question), answer, signal);
    }
  } catch (error) {
    if (answer.ending === "unfinished") answer.ending = signal.aborted ? "stopped" : "interrupted";
    if (!signal.aborted) failure = error;
  }
  clearInterval(saving);
  const older = chat.contextOf(question).slice(0, -1).map((at) => chat.messages[at]);
  const isKept = answer.content || answer.reasoning;
  if (isKept) {
    await save(chat); // so that an answer which looks finished survives a reload
  } else {
    chat.messages.pop();
    Object.assign(chat, { leaf, start });
    undo?.();
    save(chat);
  }
  if (failure) {
    const again = (!isKept && retry) || ((shorter) => regenerate(chat, question, shorter));
    chat.problem = { text: failure.message, remedy: remedyFor(failure, older, again) };
  }
  chat.running = null;
  redraw();
}

function checkAdapter(chat) {
  const { adapter } = chat;
  if (!adapter || server.adapters.includes(adapter)) return;
  throw new Error(`The server no longer has the adapter “${adapter}”. Choose another, or none.`);
}

const FULL = "context_length_exceeded";

function remedyFor({ code, status, message }, olderMessages, again) {
  const isTooLarge = code === FULL || status === 413;
  const mayBeOlderImages = status === 400 && /\bimages\b/.test(message);
  if (olderMessages.some(({ images }) => isTooLarge || (mayBeOlderImages && images?.length))) {
    return { label: "Go on without the oldest turns", run: () => again(true) };
  }
  const mayPass = status === 0 || status === 429 || status >= 500;
  return mayPass ? { label: "Try again", run: () => again(false) } : null;
}

async function stream(body, answer, signal) {
  const sent = performance.now();
  let first, reason, total, drawing;
  for await (const { choices, usage } of events(await call("v1/chat/completions", body, signal))) {
    const [choice] = choices;
    answer.reasoning += choice?.delta.reasoning ?? "";
    answer.content += choice?.delta.content ?? "";
    reason = choice?.finish_reason ?? reason;
    total = usage?.total_tokens ?? total;
    if (usage?.completion_tokens > answer.tokens) {
      const time = performance.now();
      answer.tokens = usage.completion_tokens;
      first ??= { time, tokens: answer.tokens };
      answer.wait = (first.time - sent) / 1000;
      // Tokens that arrive in one burst say nothing about speed, so the wait counts at first.
      const since = time - first.time > BURST_MS ? first : { time: sent, tokens: 0 };
      answer.rate = ((answer.tokens - since.tokens) * 1000) / Math.max(time - since.time, 1);
    }
    drawing ??= setTimeout(() => {
      drawing = null;
      redraw();
    }, drawMs(answer));
  }
  answer.ending = reason === "length" ? "cut off at the token limit" : "";
  if (reason === "length" && total >= server.model.max_model_len) {
    throw Object.assign(new Error("The answer was cut off because the context is full."), { code: FULL });
  }
  if (!answer.content) {
    throw new Error(answer.reasoning ? "The model ended before it had answered." : "The model wrote nothing.");
  }
}
