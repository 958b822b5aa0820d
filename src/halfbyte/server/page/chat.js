// A chat, and the record as which it is stored. Its messages form a tree, so that editing and
// regenerating erase nothing.
//
// record   version, id, revision (new at each write), title, updated (ms since 1970), messages,
//          leaf (the last message shown), start (the first that the model is sent; -1 for all),
//          adapter ("" for none), attachments (the draft's images)
// message  role, parent (an index; -1 for a first message), content, and
//          for a user: images; for an assistant: reasoning, adapter, ending, tokens, rate, wait
// image    name, url (a data: URL)

/** The version of all that the page stores. A later one must read what this one wrote. */
export const VERSION = 1;

const TITLE_LENGTH = 80;

// Unlike randomUUID, getRandomValues exists on plain HTTP too.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const titleOf = (text) => text.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ");

const isText = (value) => typeof value === "string";
const isIndex = (value, end) => Number.isInteger(value) && value >= -1 && value < end;
const areImages = (list) =>
  Array.isArray(list) && list.every((image) => isText(image?.url) && image.url.startsWith("data:"));

function isMessage(message, at) {
  if (!isIndex(message?.parent, at) || !isText(message.content)) return false;
  if (message.role === "user") return areImages(message.images);
  return (
    message.role === "assistant" &&
    message.parent >= 0 &&
    [message.reasoning, message.adapter, message.ending].every(isText) &&
    [message.tokens, message.rate, message.wait].every(Number.isFinite)
  );
}

export function isReadable(record) {
  return (
    record.version === VERSION &&
    [record.revision, record.title, record.adapter].every(isText) &&
    Number.isFinite(record.updated) &&
    Array.isArray(record.messages) &&
    [...record.messages].every(isMessage) &&
    [record.leaf, record.start].every((index) => isIndex(index, record.messages.length)) &&
    areImages(record.attachments)
  );
}

export class Chat {
  revision = newId();
  updated = Date.now();
  messages = [];
  leaf = -1;
  start = -1;
  attachments = [];

  // These are not stored.
  running = null; // the AbortController of the answer being written
  problem = null; // {text, remedy?: {label, run}}
  unreadable = null; // what is stored under this id, if it is no chat that can be read

  constructor(id, adapter) {
    this.id = id;
    this.adapter = adapter;
  }

  get isEmpty() {
    return !this.messages.length && !this.attachments.length;
  }

  get title() {
    return this.isEmpty ? "" : titleOf(this.messages[this.pathTo(this.leaf)[0]]?.content ?? "") || "Image";
  }

  toRecord() {
    const { id, revision, title, updated, messages, leaf, start, adapter, attachments } = this;
    return { version: VERSION, id, revision, title, updated, messages, leaf, start, adapter, attachments };
  }

  adopt({ revision, updated, messages, leaf, start, adapter, attachments }) {
    Object.assign(this, { revision, updated, messages, leaf, start, adapter, attachments });
  }

  /** Adds a message, shows its branch, and returns its index. */
  add(message) {
    this.updated = Date.now();
    this.leaf = this.messages.push(message) - 1;
    return this.leaf;
  }

  /** Returns the indices of the messages that lead to this one, with its own last. */
  pathTo(index) {
    const path = [];
    for (let at = index; at >= 0; at = this.messages[at].parent) path.push(at);
    return path.reverse();
  }

  /** Returns the indices of the messages that the model is sent to answer this one. */
  contextOf(index) {
    const path = this.pathTo(index);
    return path.slice(Math.max(path.indexOf(this.start), 0));
  }

  /** Returns the indices of a message and its alternatives, oldest first. */
  versionsOf(index) {
    const { parent } = this.messages[index];
    return [...this.messages.keys()].filter((at) => this.messages[at].parent === parent);
  }

  /** Shows the latest branch that goes through this message. */
  show(index) {
    this.leaf = this.messages.findLastIndex((_, at) => this.pathTo(at).includes(index));
  }
}
