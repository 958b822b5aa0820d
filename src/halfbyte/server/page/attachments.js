// Adds files to a chat's draft: an image as an attachment, and a text file as text.

import { save } from "./library.js";
import { server } from "./server.js";
import { drafts } from "./texts.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_TEXT_BYTES = 2 ** 20;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function addImage(chat, file) {
  if (!server.model) throw new Error("the server has not said yet whether its model takes images.");
  if (!server.takesImages) throw new Error("this model reads text only, not images.");
  if (!IMAGE_TYPES.includes(file.type)) throw new Error("an image must be PNG, JPEG, WebP or GIF.");
  const url = await dataUrl(file);
  chat.attachments = [...chat.attachments, { name: file.name, url }];
}

async function addText(chat, file) {
  const text = await file.slice(0, MOST_TEXT_BYTES).text();
  if (/[\0\ufffd]|^%PDF-/.test(text.slice(0, -1))) throw new Error("it is neither an image nor text in UTF-8.");
  if (file.size > MOST_TEXT_BYTES) throw new Error("a text file may have at most 1 MB.");
  let fence = "```";
  while (text.includes(fence)) fence += "`";
  const block = `${file.name}:\n${fence}\n${text.trimEnd()}\n${fence}\n`;
  drafts.set(chat.id, [drafts.get(chat.id).trimEnd(), block].filter(Boolean).join("\n\n"));
}

/** Adds what it can, and says why not the rest. */
export async function attach(chat, files) {
  await chat.ready;
  const refusals = [];
  for (const file of files) {
    const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml";
    await (isImage ? addImage : addText)(chat, file).catch((error) => {
      refusals.push(`${file.name} was not added: ${error.message}`);
    });
  }
  chat.problem = refusals.length ? { text: refusals.join(" ") } : null;
  save(chat);
}
