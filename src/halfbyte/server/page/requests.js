// Makes a request of a chat, and finds how much of the chat fits in the context.

import { call } from "./api.js";
import { server } from "./server.js";
import { samplingSettings, systemPrompt } from "./settings.js";

const SHARE_FOR_THE_ANSWER = 0.25; // of the context, unless the settings ask for more

function wireMessage({ role, content, images }) {
  if (!images?.length) return { role, content };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

function conversation(chat, indices) {
  const messages = indices.map((at) => wireMessage(chat.messages[at])).filter(({ content }) => content);
  if (systemPrompt()) messages.unshift({ role: "system", content: systemPrompt() });
  return { model: chat.adapter || server.model.id, messages };
}

/** Returns the body that asks for an answer to the message at `question`. */
export function completionBody(chat, question) {
  return {
    ...conversation(chat, chat.contextOf(question)),
    ...samplingSettings(),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

/** Resolves to the earliest later `start` of the chat that leaves room for an answer. */
export async function startThatFits(chat, question, signal) {
  const sent = chat.contextOf(question);
  const starts = sent.slice(1).filter((at) => chat.messages[at].role === "user");
  const context = server.model.max_model_len;
  const room = Math.max(samplingSettings().max_tokens ?? 0, context * SHARE_FOR_THE_ANSWER);

  async function fits(start) {
    try {
      const reply = await call("tokenize", conversation(chat, sent.slice(sent.indexOf(start))), signal);
      return (await reply.json()).count + room <= context;
    } catch (error) {
      if (error.status === 400 || error.status === 413) return false; // too large even to count
      throw error;
    }
  }

  let [low, high] = [0, starts.length - 1]; // the last is the question, which always goes
  while (low < high) {
    const middle = (low + high) >> 1;
    if (await fits(starts[middle])) high = middle;
    else low = middle + 1;
  }
  return starts[low] ?? chat.start;
}
