// Holds the chats of this tab, and keeps them in step with the database and with other tabs.
// A chat that cannot be stored stays here, and is tried again at each later write.

import { Chat, isReadable, newId, titleOf } from "./chat.js";
import * as database from "./database.js";
import { drafts, settings } from "./texts.js";
import { redraw } from "./views.js";

const opened = new Map();
const changed = new Set(); // chats whose latest state no write has taken yet
const otherTabs = new BroadcastChannel(database.SCOPE);
let stored = new Map(); // the database's listing
let queue = Promise.resolve();
let failure = null;

/** The chat that is shown. */
export let current = null;

/** Runs this tab's reads and writes in order. Never rejects. */
function enqueue(work) {
  queue = queue.then(async () => {
    try {
      await work();
      stored = await database.list();
      if (!changed.size) failure = null;
    } catch (error) {
      failure = error ?? new Error();
    }
    redraw();
  });
  return queue;
}

/** Shows the chat that has this id, or else an empty one. Its `ready` settles once it is read. */
export function open(id) {
  if (!opened.has(id)) opened.set(id, new Chat(id, settings.get("adapter")));
  current = opened.get(id);
  current.ready = load(current);
  redraw();
}

function load(chat) {
  return enqueue(async () => {
    const record = await database.read(chat.id);
    if (!record || record.revision === chat.revision || chat.running || changed.has(chat)) return;
    if (isReadable(record)) {
      chat.adopt(record);
    } else {
      chat.unreadable = record;
      chat.problem = { text: "This chat is damaged or from a later version. It is kept as it is, and can be downloaded." };
    }
  });
}

export function save(chat) {
  if (opened.get(chat.id) === chat) changed.add(chat); // unless it was deleted
  redraw();
  return enqueue(writeChanged);
}

async function writeChanged() {
  let refusal = null;
  for (const chat of [...changed].filter((each) => changed.delete(each))) {
    try {
      await write(chat);
    } catch (error) {
      if (!chat.isEmpty) changed.add(chat);
      refusal = error; // a smaller chat may still fit
    }
  }
  otherTabs.postMessage(null);
  if (refusal) throw refusal;
}

async function write(chat) {
  const revision = newId();
  const record = chat.isEmpty ? null : { ...chat.toRecord(), revision };
  if (await database.replace(chat.id, chat.revision, record)) {
    chat.revision = revision;
  } else if (record) {
    goOnAsCopy(chat);
    await write(chat);
  }
}

/** Gives a chat a new id, since what is stored under its own is not this tab's to overwrite. */
function goOnAsCopy(chat) {
  const [old, id] = [chat.id, newId()];
  const text = "Another tab changed this chat too, so this is now a copy. Both are in the list.";
  chat.problem = chat.unreadable ? null : { text };
  Object.assign(chat, { id, unreadable: null });
  opened.delete(old);
  opened.set(id, chat);
  drafts.set(id, drafts.get(old));
  if (chat === current) history.replaceState(null, "", `#${id}`);
}

export function remove(id) {
  const chat = opened.get(id);
  opened.delete(id);
  changed.delete(chat);
  chat?.running?.abort();
  drafts.set(id, "");
  settings.flush(); // there may be room now
  return enqueue(async () => {
    await database.remove(id);
    stored.delete(id);
    drafts.set(id, ""); // the abort may have handed a message back
    await writeChanged();
  });
}

/** Returns {id, title} for each chat and each lone draft, latest first. */
export function listing() {
  const entries = new Map(stored);
  for (const chat of opened.values()) {
    if (!chat.isEmpty && (changed.has(chat) || chat.running)) entries.set(chat.id, chat);
  }
  for (const [id, draft] of drafts.values) {
    if (entries.has(id) || !draft.trim()) continue;
    entries.set(id, { updated: Number.MAX_VALUE, title: `Draft: ${titleOf(draft)}` });
  }
  return [...entries]
    .sort(([, one], [, other]) => other.updated - one.updated)
    .map(([id, { title }]) => ({ id, title }));
}

const CAUSES = {
  QuotaExceededError: "The browser's storage is full; delete a chat to make room.",
  VersionError: "The stored chats are from a later version of halfbyte, and are left as they are.",
};

/** Returns why things are not being stored, or "" if they are. */
export function storageProblem() {
  if (failure) {
    const cause = CAUSES[failure.name] ?? "The browser does not let this page use its storage.";
    return `${cause} New messages last only while this tab is open, so download any chat that you need.`;
  }
  const isFull = drafts.unsaved.size || settings.unsaved.size;
  return isFull ? "The browser's storage is full or blocked, so a draft or a setting lasts only while this tab is open." : "";
}

otherTabs.onmessage = () => load(current);

addEventListener("beforeunload", (event) => {
  if ((failure && changed.size) || drafts.unsaved.size) event.preventDefault();
});
